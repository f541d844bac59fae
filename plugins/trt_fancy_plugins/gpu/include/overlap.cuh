// From Hopper on, a launch may start while the one before it in the stream still runs, which hides
// most of its latency. Such a kernel must call await_previous() before it touches any memory that
// an earlier kernel may be using. Elsewhere, and in ordinary launches, these do nothing.
#pragma once

#include "types.cuh"

namespace fancy {

// Returns once the launch before has ended and its writes are visible.
FANCY_FN void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next launch start, once every block has called this or ended.
FANCY_FN void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace fancy
