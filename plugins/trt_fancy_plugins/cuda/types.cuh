// Storage types, and their conversion to and from the type that the maths runs in.
// The including source defines Real. Branches without __CUDA_ARCH__ let tests build for the host.
#pragma once

#define FANCY_FN __device__ __forceinline__

namespace fancy {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using float32 = float;
using float64 = double;
using int8 = signed char;
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };

template <class To, class From>
FANCY_FN To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// N elements that move as one access of up to 16 bytes.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T lane[N];
};

template <class T>
FANCY_FN Real widen(T v) { return Real(v); }
FANCY_FN Real widen(bfloat16 v) { return bit_cast<float>(u32(v.bits) << 16); }
FANCY_FN Real widen(float16 v) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(v.bits));
  return wide;
#else
  return Real(bit_cast<_Float16>(v.bits));
#endif
}

// Every narrowing rounds to nearest, ties to even.
FANCY_FN void narrow(float32& to, Real v) { to = v; }
FANCY_FN void narrow(float64& to, Real v) { to = v; }
FANCY_FN void narrow(int8& to, Real v) { to = int8(rintf(fminf(fmaxf(v, -128.f), 127.f))); }
FANCY_FN void narrow(float16& to, float v) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(v));
#else
  to.bits = bit_cast<u16>(_Float16(v));
#endif
}
FANCY_FN void narrow(bfloat16& to, float v) {
  const u32 bits = bit_cast<u32>(v);
  to.bits = v != v ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T, int N>
FANCY_FN Pack<T, N> narrow_all(const Real (&v)[N], T) {
  Pack<T, N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k) narrow(pack.lane[k], v[k]);
  return pack;
}

#if __CUDA_ARCH__ >= 800
// From Ampere on, one instruction narrows two values.
#define FANCY_NARROW_PAIRS(T, ptx)                                                               \
  FANCY_FN Pack<T, 8> narrow_all(const float (&v)[8], T) {                                       \
    Pack<u32, 4> pairs;                                                                          \
    _Pragma("unroll") for (int k = 0; k < 4; ++k)                                                \
        asm("cvt.rn." ptx ".f32 %0, %1, %2;" : "=r"(pairs.lane[k]) : "f"(v[2 * k + 1]), "f"(v[2 * k])); \
    return bit_cast<Pack<T, 8>>(pairs);                                                          \
  }
FANCY_NARROW_PAIRS(float16, "f16x2")
FANCY_NARROW_PAIRS(bfloat16, "bf16x2")
#endif

}  // namespace fancy
