// Forms that source.py puts in place of some steps, because they take fewer instructions.
#pragma once

#include "math.cuh"

namespace fancy {

// The error is absolute, about 2^-21, plus one rounding of the argument.
FANCY_HARDWARE(hardware_sin, "sin.approx.ftz", sinf(x))

// clip(x, -limit, limit), for a limit that is not negative
FANCY_FN Real limit_size(Real x, Real limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return clip(x, -limit, limit);
#endif
}

}  // namespace fancy
