// The functions that formulas call. The including source picks one of three tiers:
//   FANCY_BITS 16  FP32 maths good to about 3e-5, a tenth of an FP16 ULP, in few enough
//                  instructions to keep up with memory;
//   FANCY_BITS 32  FP32 maths good to a few ULP;
//   FANCY_BITS 64  FP64 maths from the CUDA library.
// Errors are relative in every tier, down through the subnormal range: BF16 has FP32's exponents.
// tools/fit_polynomials.py derives the coefficients.
#pragma once

#include "types.cuh"

namespace fancy {

// ---- Exact in every tier ----

// Left to itself, the compiler turns a ternary with costly sides into a branch for each element.
FANCY_FN Real where(bool test, Real a, Real b) {
#if defined(__CUDA_ARCH__) && FANCY_BITS != 64
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p;}" : "+f"(a) : "f"(b), "r"(u32(test)));
  return a;
#else
  return test ? a : b;
#endif
}
FANCY_FN Real abs(Real x) { return ::fabs(x); }
FANCY_FN Real floor(Real x) { return ::floor(x); }
FANCY_FN Real ceil(Real x) { return ::ceil(x); }
FANCY_FN Real square(Real x) { return x * x; }

// a * b, except that a == 0 wins over an infinite b. This is how infinities reach their limit.
FANCY_FN Real times(Real a, Real b) { return a == 0 ? Real(0) : a * b; }

// Unlike fmaxf and fminf, these keep a NaN in their first argument.
#if __CUDA_ARCH__ >= 800 && FANCY_BITS != 64
FANCY_FN Real max(Real a, Real b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
FANCY_FN Real min(Real a, Real b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
FANCY_FN Real max(Real a, Real b) { return a < b ? b : a; }
FANCY_FN Real min(Real a, Real b) { return a > b ? b : a; }
#endif
FANCY_FN Real clip(Real x, Real lo, Real hi) { return min(max(x, lo), hi); }

FANCY_FN Real erf(Real x) { return ::erf(x); }
FANCY_FN Real sin(Real x) { return ::sin(x); }
FANCY_FN Real cos(Real x) { return ::cos(x); }

FANCY_FN Real horner(Real, Real sum) { return sum; }
template <class... Rest>
FANCY_FN Real horner(Real x, Real sum, Real next, Rest... rest) {
  return horner(x, ::fma(sum, x, next), rest...);
}

// Decaying exponentials are carried multiplied by kUp, and brought down by the last operation.
// A product such as x * exp(x) then rounds once, even where exp(x) alone would be subnormal.
constexpr Real kUp = 0x1p40, kDown = 0x1p-40;
constexpr Real kLog2e = 1.4426950408889634, kInvSqrt2Pi = 0.3989422804014327;

// ---- One definition for each tier ----
//   exp_up(z, lo)   exp(z + lo) * kUp, for z <= 20 and a rounding residue lo
//   gauss_up(a)     exp(-a^2 / 2) * kUp, for 0 <= a <= kGaussEnd
//   tail_up(a)      Phi(-a) * kUp, likewise
//   reciprocal(d)   1 / d, for 1 <= d < 2^126
//   log1p_unit(e)   log(1 + e), for 0 <= e <= 1

#if FANCY_BITS == 64

constexpr Real kGaussEnd = 40, kExpEnd = 800;
FANCY_FN Real exp_up(Real z, Real lo = 0) { return z < -kExpEnd ? 0 : ::exp(z) * kUp * (1 + lo); }
FANCY_FN Real gauss_up(Real a) { return ::exp(-a * a / 2) * kUp; }
FANCY_FN Real tail_up(Real a) { return ::erfc(a * 0.7071067811865476) * (kUp / 2); }
FANCY_FN Real reciprocal(Real d) { return 1 / d; }
FANCY_FN Real log1p_unit(Real e) { return ::log1p(e); }
FANCY_FN Real sqrt(Real x) { return ::sqrt(x); }
FANCY_FN Real rsqrt(Real x) { return 1 / ::sqrt(x); }
FANCY_FN Real sin_squared(Real x) { return x - x == 0 ? square(::sin(x)) : 0; }
FANCY_FN Real sin_of(Real k, Real x) { return ::sin(k * x); }

#else

#ifdef __CUDA_ARCH__
#define FANCY_HARDWARE(name, ptx, host) \
  FANCY_FN float name(float x) { asm(ptx ".f32 %0, %0;" : "+f"(x)); return x; }
#else
#define FANCY_HARDWARE(name, ptx, host) FANCY_FN float name(float x) { return host; }
#endif
// The ftz forms are one instruction each; they flush subnormal arguments and results.
FANCY_HARDWARE(ex2_ftz, "ex2.approx.ftz", x < -126 ? 0 : exp2f(x))
FANCY_HARDWARE(rcp_ftz, "rcp.approx.ftz", 1 / x)
FANCY_HARDWARE(ex2, "ex2.approx", exp2f(x))
FANCY_HARDWARE(lg2, "lg2.approx", log2f(x))
FANCY_HARDWARE(sqrt, "sqrt.approx", sqrtf(x))
FANCY_HARDWARE(rsqrt, "rsqrt.approx", 1 / sqrtf(x))

constexpr Real kGaussEnd = 15, kExpEnd = 200;

// sin(pi * r), for |r| <= 1/2
FANCY_FN Real sin_pi(Real r) {
  return r * horner(r * r, 0.0775603876f, -0.598242104f, 2.55006981f, -5.16770983f, 3.14159274f);
}

// sin(k * x), finite for every finite x, also where the product overflows.
FANCY_FN Real sin_of(Real k, Real x) {
  const Real turns = clip(k * 0.318309886f * x, -0x1p22f, 0x1p22f), whole = turns + 0x1.8p23f;
  const Real r = turns - (whole - 0x1.8p23f) + (x - x);
  return sin_pi(bit_cast<float>(bit_cast<u32>(r) ^ bit_cast<u32>(whole) << 31));
}

// sin(x)^2, reduced over its period. An infinite x gives 0, so that x + c sin(ax)^2 has its limit.
FANCY_FN Real sin_squared(Real x) {
  const Real turns = fminf(abs(x) * 0.318309886f, 0x1p22f);
  return square(sin_pi(turns - ((turns + 0x1p23f) - 0x1p23f)));
}

// x^y from |x|^y
FANCY_FN Real signed_power(Real x, Real y, Real size) {
  const bool whole = floor(y) == y, odd = whole && floor(y / 2) != y / 2;
  return where(!whole && x < 0 && x != -INFINITY, NAN, where(odd && bit_cast<int>(x) < 0, -size, size));
}

#if FANCY_BITS == 32

FANCY_FN Real exp_up(Real z, Real lo = 0) {
  const Real whole = fmaf(z, kLog2e, 0x1.8p23f) - 0x1.8p23f;
  const Real part = fmaf(z, kLog2e, -whole) + fmaf(z, 1.92596299e-8f, lo * kLog2e);
  return where(z < -kExpEnd, 0, ex2_ftz(part) * ex2_ftz(whole + 40));
}
FANCY_FN Real reciprocal(Real d) {
  const Real r = rcp_ftz(d);
  return fmaf(fmaf(-d, r, 1), r, r);
}
FANCY_FN Real gauss_up(Real a) {
  const Real half = -0.5f * a, z = half * a;
  return exp_up(z, fmaf(half, a, -z));
}
FANCY_FN Real tail_up(Real a) {
  const Real t = reciprocal(fmaf(a, 0.25f, 1));
  const Real mills = horner(t - 0.5f, 0.0171771292f, 0.0111781852f, -0.0501890592f, -0.0561633743f,
                            0.0601920336f, 0.241613954f, 0.373047322f, 0.387136906f, 0.303948283f, 0.188821286f);
  return gauss_up(a) * t * mills;
}
FANCY_FN Real log1p_unit(Real e) { return log1pf(e); }

#else

FANCY_FN Real exp_up(Real z, Real = 0) { return ex2_ftz(fmaf(z, kLog2e, 40)); }
FANCY_FN Real reciprocal(Real d) { return rcp_ftz(d); }
FANCY_FN Real gauss_up(Real a) { return ex2_ftz(fmaf(a * a, -0.5f * kLog2e, 40)); }
FANCY_FN Real tail_up(Real a) {
  return ex2_ftz(horner(a, 7.35470851e-11f, -6.75721701e-09f, 2.75622511e-07f, -6.60512296e-06f,
                        0.000103932325f, -0.00114057143f, 0.00910042226f, -0.054872822f, -0.457779527f,
                        -1.15144277f, 39.0000114f));
}
FANCY_FN Real log1p_unit(Real e) {
  return e * horner(e, -0.0238691252f, 0.101222232f, -0.210048661f, 0.325206667f, -0.499361366f, 0.999991596f);
}

#endif
#endif

#if FANCY_BITS == 16

// Each hardware approximation has a small absolute error, so a short series takes over near a root.
FANCY_FN Real exp(Real x) { return ex2(x * kLog2e); }
FANCY_FN Real expm1(Real x) {
  return where(abs(x) < 0.03125f, x * horner(x, 1 / 6.f, 0.5f, 1.f), ex2_ftz(x * kLog2e) - 1);
}
FANCY_FN Real log1p_near_zero(Real d) { return d * horner(d, 1 / 3.f, -0.5f, 1.f); }
FANCY_FN Real log(Real x) { return where(abs(x - 1) < 0.03125f, log1p_near_zero(x - 1), lg2(x) * (1 / kLog2e)); }
FANCY_FN Real log1p(Real x) { return where(abs(x) < 0.03125f, log1p_near_zero(x), lg2(1 + x) * (1 / kLog2e)); }
FANCY_FN Real tanh(Real x) {
  return where(abs(x) < 0.0625f, x * fmaf(x * x, -1 / 3.f, 1), fmaf(rcp_ftz(ex2_ftz(x * (2 * kLog2e)) + 1), -2, 1));
}
FANCY_FN Real pow(Real x, Real y) { return signed_power(x, y, ex2(times(y, lg2(abs(x))))); }

#else

FANCY_FN Real exp(Real x) { return ::exp(x); }
FANCY_FN Real expm1(Real x) { return ::expm1(x); }
FANCY_FN Real log(Real x) { return ::log(x); }
FANCY_FN Real log1p(Real x) { return ::log1p(x); }
FANCY_FN Real tanh(Real x) { return ::tanh(x); }

#if FANCY_BITS == 64
FANCY_FN Real pow(Real x, Real y) { return ::pow(x, y); }
#else
__device__ __noinline__ inline Real library_pow(Real x, Real y) { return ::pow(x, y); }

// With |x| = 2^k m, x^y = 2^(y k) 2^(y log2(m)). The first product is exact, and for small y the
// second needs no extra precision. That takes half the instructions of powf.
FANCY_FN Real pow(Real x, Real y) {
  if (!(abs(y) <= 3 && abs(x) >= 0x1p-40f && abs(x) <= 0x1p40f)) return library_pow(x, y);
  const int exponent = (bit_cast<int>(abs(x)) - 0x3f3504f3) & 0xff800000;
  const Real k = exponent * 0x1p-23f, f = bit_cast<float>(bit_cast<int>(abs(x)) - exponent) - 1;
  const Real log2_m = f * horner(f, -0.10997618f, 0.186207011f, -0.191068172f, 0.204596281f, -0.239616305f,
                                 0.288567573f, -0.360696703f, 0.480898231f, -0.721347332f, 1.44269502f);
  const Real whole = fmaf(y, k + log2_m, 0x1.8p23f) - 0x1.8p23f;
  return signed_power(x, y, ex2_ftz(fmaf(y, log2_m, fmaf(y, k, -whole))) * ex2_ftz(whole));
}
#endif

#endif

// ---- Built on the above ----

// The pieces of sigmoid(z + lo): e = exp(-|z + lo|) * kUp, and r = 1 / (1 + exp(-|z + lo|)).
struct Logistic {
  Real z, shortfall, e, r;  // |z + lo| = |z| - shortfall
  FANCY_FN Logistic(Real z, Real lo = 0)
      : z(z), shortfall(z < 0 ? lo : -lo), e(exp_up(-abs(z), shortfall)), r(reciprocal(::fma(e, kDown, Real(1)))) {}
};

// The logistic of beta * x, without the rounding of the product, which the tail would magnify.
FANCY_FN Logistic logistic_of(Real beta, Real x) {
  const Real z = times(beta, x);
  return Logistic(z, beta == 0 ? 0 : ::fma(beta, x, -z));
}

FANCY_FN Real sigmoid(Real x) {
  const Logistic s(x);
  return where(x >= 0, s.r, s.e * s.r * kDown);
}

// sigmoid'(x) = sigmoid(x) * sigmoid(-x)
FANCY_FN Real dsigmoid(Real x) {
  const Logistic s(x);
  return s.e * s.r * s.r * kDown;
}

// x * sigmoid(z)
FANCY_FN Real gated(Real x, Logistic s) { return where(s.z >= 0, x * s.r, times(s.e * s.r, x) * kDown); }

// sigmoid(z) + w * sigmoid'(z): the derivative of x * sigmoid(z), with w = x * dz/dx
FANCY_FN Real gated_slope(Real w, Logistic s) {
  const Real small = s.e * s.r, bump = times(small * s.r, w);
  return where(s.z >= 0, ::fma(bump, kDown, s.r), (small + bump) * kDown);
}

// sigmoid'(z) * (2 - z * tanh(z / 2)): the second derivative of z * sigmoid(z)
FANCY_FN Real gated_curvature(Real beta, Logistic s) {
  const Real bracket = ::fma(s.e * kDown, 2 + abs(s.z), 2 - abs(s.z) + s.shortfall) * s.r;
  return times(s.e * s.r * s.r, bracket) * beta * kDown;
}

// log(1 + exp(x)) = max(x, 0) + log(1 + exp(-|x|))
FANCY_FN Real softplus(Real x) { return max(x, 0) + log1p_unit(exp_up(-abs(x)) * kDown); }

// x / (1 + |x|)
FANCY_FN Real softsign(Real x) {
  const Real bounded = clip(x, -0x1p100, 0x1p100);
  return bounded * reciprocal(1 + abs(bounded));
}

FANCY_FN Real normal_cdf(Real x) {
  const Real tail = tail_up(min(abs(x), kGaussEnd)) * kDown;
  return x < 0 ? tail : 1 - tail;
}

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|)
FANCY_FN Real gelu(Real x) {
  const Real a = min(abs(x), kGaussEnd);
  return ::fma(a * tail_up(a), -kDown, max(x, 0));
}

// Phi(x) + x * phi(x)
FANCY_FN Real gelu_slope(Real x) {
  const Real a = min(abs(x), kGaussEnd);
  const Real left = ::fma(a * -kInvSqrt2Pi, gauss_up(a), tail_up(a)) * kDown;
  const Real slope = x < 0 ? left : 1 - left;
#if FANCY_BITS == 32  // near 0 the two terms cancel, which a series avoids
  const Real series = horner(x * x, 7.27681027e-06f, -0.000110614143f, 0.0011525068f, -0.00949797966f,
                             0.0598412342f, -0.265961528f, 0.797884583f);
  return where(a < 1, fmaf(x, series, 0.5f), slope);
#else
  return slope;
#endif
}

// x * tanh(softplus(x)) = x * n / (n + 2), with e = exp(x) and n = e * (e + 2)
FANCY_FN Real mish(Real x) {
  const Real e = exp_up(x), n = e * ::fma(e, kDown, Real(2));
  return where(x > 20, x, max(x, -kExpEnd) * n * reciprocal(::fma(n, kDown, Real(2))) * kDown);
}

// e * r * (e + 2 + 4 * x * (e + 1) * r), with r = 1 / (n + 2)
FANCY_FN Real mish_slope(Real x) {
  const Real e = exp_up(x), plus2 = ::fma(e, kDown, Real(2));
  const Real r = reciprocal(::fma(e * plus2, kDown, Real(2)));
  const Real sum = ::fma(max(x, -kExpEnd) * r, ::fma(e, 4 * kDown, Real(4)), plus2);
  return where(x > 20, 1, e * r * sum * kDown);
}

}  // namespace fancy
