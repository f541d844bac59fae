// Enough of CUDA to run a kernel on one CPU thread, a block at a time.
//
// Threads run one after another on a fiber. One that must wait keeps its fiber, and the rest go on
// with another, so a kernel that never waits never switches. A thread runs as far ahead of the
// others as its barriers allow, which turns a missing barrier into a wrong result.
#include <link.h>
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static thread_local  // which gathers it in one segment, to be poisoned

static struct { unsigned x; } blockIdx, threadIdx, blockDim, gridDim;

namespace host {

constexpr unsigned kMostThreads = 1024, kStackBytes = 1 << 17;
enum State { kRunnable, kAtBarrier, kInWarp, kDone };

static struct Thread {
  State state;
  unsigned mask, fiber;
  unsigned long long offered;
} threads[kMostThreads];

// swapcontext makes a system call, so only a fiber's first entry uses a context.
static jmp_buf scheduler, fibers[kMostThreads];
static char stacks[kMostThreads][kStackBytes];
static unsigned fibers_made, fibers_used, started;
static void (*kernel)();

[[gnu::noinline]] static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void run_fiber() {
  for (const unsigned own = fibers_made++;; jump(fibers[own], scheduler)) {
    while (started < blockDim.x) {
      threads[threadIdx.x = started++] = {kRunnable, 0, own};
      kernel();
      threads[threadIdx.x].state = kDone;
    }
  }
}

[[gnu::noinline]] static void start_more_threads() {
  if (fibers_used++ < fibers_made) return jump(scheduler, fibers[fibers_used - 1]);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[fibers_made], 0, kStackBytes};
  makecontext(&context, run_fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void wait(State state, unsigned mask = 0) {
  Thread& own = threads[threadIdx.x];
  own.state = state, own.mask = mask;
  jump(fibers[own.fiber], scheduler);
}

// Lets the chosen threads go on, if all those that have not ended wait in `state`.
template <class Chosen>
static bool release(unsigned first, unsigned end, State state, Chosen chosen) {
  bool waiting = false;
  for (unsigned t = first; t < end; ++t) {
    if (!chosen(t) || threads[t].state == kDone) continue;
    if (threads[t].state != state) return false;
    waiting = true;
  }
  for (unsigned t = first; t < end; ++t) {
    if (chosen(t) && threads[t].state != kDone) jump(scheduler, fibers[threads[threadIdx.x = t].fiber]);
  }
  return waiting;
}

static bool release_any() {
  for (unsigned t = 0; t < blockDim.x; ++t) {
    if (threads[t].state != kInWarp) continue;
    const unsigned first = t / 32 * 32, end = first + 32 < blockDim.x ? first + 32 : blockDim.x;
    if (release(first, end, kInWarp, [mask = threads[t].mask](unsigned u) { return mask >> u % 32 & 1; })) return true;
  }
  return release(0, blockDim.x, kAtBarrier, [](unsigned) { return true; });
}

static struct { void* start; size_t size; } shared;

static void find_shared_memory() {
  __shared__ volatile char marker;
  marker = 0;
  dl_iterate_phdr([](dl_phdr_info* library, size_t, void*) {
    for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
      if (part->p_type == PT_TLS && size_t(&marker) - size_t(library->dlpi_tls_data) < part->p_memsz) {
        shared = {library->dlpi_tls_data, part->p_memsz};
      }
    }
    return 0;
  }, nullptr);
}

// The size of the kernel's argument, or 0 if its threads wait for each other for ever.
template <class Params>
static int run_grid(void (*entry)(Params), const void* params, unsigned blocks, unsigned block_size) {
  static struct { void (*entry)(Params); const Params* params; } call;
  call = {entry, static_cast<const Params*>(params)};
  kernel = [] { call.entry(*call.params); };
  gridDim.x = blocks, blockDim.x = block_size;
  find_shared_memory();
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared.start, 0xff, shared.size);
    for (unsigned t = 0; t < block_size; ++t) threads[t].state = kRunnable;
    for (started = fibers_used = 0; started < block_size;) {
      start_more_threads();
      while ((started % 32 == 0 || started == block_size) && release_any()) {}
    }
    for (unsigned t = 0; t < block_size; ++t) {
      if (threads[t].state != kDone) return fibers_made = 0;
    }
  }
  return sizeof(Params);
}

// The value of another lane in the same group of `width`; the caller's own if there is no such lane.
template <class T>
static T shuffle(unsigned mask, T value, int lane, int width) {
  const unsigned source = 0 <= lane && lane < width ? threadIdx.x / width * width + lane : threadIdx.x;
  memcpy(&threads[threadIdx.x].offered, &value, sizeof value);
  wait(kInWarp, mask);
  const bool present = source < blockDim.x && mask >> source % 32 & 1 && threads[source].state != kDone;
  const unsigned long long bits = present ? threads[source].offered : ~0ull;
  wait(kInWarp, mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace host

static void __syncthreads() { host::wait(host::kAtBarrier); }
static void __syncwarp(unsigned mask = ~0u) { host::wait(host::kInWarp, mask); }
static void __threadfence() {}

#define HOST_SHUFFLE(name, lane) \
  template <class T>             \
  static T name(unsigned mask, T value, int n, int width = 32) { return host::shuffle(mask, value, lane, width); }
HOST_SHUFFLE(__shfl_sync, n & (width - 1))
HOST_SHUFFLE(__shfl_xor_sync, threadIdx.x % width ^ n)
HOST_SHUFFLE(__shfl_up_sync, threadIdx.x % width - n)
HOST_SHUFFLE(__shfl_down_sync, threadIdx.x % width + n)

template <class T> static T __ldg(const T* address) { return *address; }
template <class T> static T __ldcg(const T* address) { return *address; }
template <class T> static T atomicAdd(T* address, T value) { const T old = *address; *address += value; return old; }
static int __clz(unsigned n) { return n ? __builtin_clz(n) : 32; }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
template <class A, class B> static auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> static auto max(A a, B b) { return a < b ? b : a; }
