// Runs a block of device code on the host. Each thread is a coroutine, which runs until it meets its warp or its block.
// Warps take turns in a random order, and each runs on to its next barrier, so a missing barrier shows.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <type_traits>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ thread_local
#define __align__(bytes)
#define __launch_bounds__(...)
#define __builtin_assume(fact)

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
struct float2 {
  float x, y;
};
constexpr uint4 blockIdx{};
extern thread_local char tiles_and_scratch[];

namespace host {

constexpr int WARPS = 8, THREADS = 32 * WARPS, STACK_BYTES = 1 << 15;
enum Waits { FOR_NOTHING, FOR_WARP, FOR_BLOCK, FOR_EVER };

struct Thread {
  jmp_buf context;
  Waits waits;
  int line;  // of the source, at which it waits for its warp
  unsigned long long offered, shared;
};

inline Thread threads[THREADS];
inline unsigned running;
inline jmp_buf scheduler;
inline std::function<void()> body;
inline bool any_voted;

inline void wait(Waits what, unsigned long long offered = 0, int line = 0) {
  Thread& own = threads[running];
  own.waits = what, own.offered = offered, own.line = line;
  if (!_setjmp(own.context)) _longjmp(scheduler, 1);
}

inline void run_bodies() {
  for (;;) wait(FOR_EVER), body();
}

[[gnu::noinline]] inline void resume(int thread) {
  running = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread].context, 1);
}

[[gnu::noinline]] inline void start(int thread) {
  static char stacks[THREADS][STACK_BYTES];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, run_bodies, 0);
  running = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline bool wait_alike(const Thread* first, int count) {
  return std::all_of(first, first + count,
                     [&](auto& own) { return own.waits == first->waits && own.line == first->line; });
}

// Returns whether every thread ended: not where some wait at a barrier or a shuffle that others do not reach.
inline bool run_block(std::function<void()> own_body) {
  static std::mt19937 random;
  for (int thread = 0; thread < THREADS && !body; thread++) start(thread);
  body = own_body;
  for (int warps[WARPS] = {0, 1, 2, 3, 4, 5, 6, 7};;) {
    std::shuffle(warps, warps + WARPS, random);
    for (int warp : warps) {
      Thread* lanes = threads + 32 * warp;
      do {
        for (int lane = 0; lane < 32; lane++) lanes[lane].shared = lanes[lane].offered;
        for (int lane = 0, flip = random() % 32; lane < 32; lane++) resume(32 * warp + (lane ^ flip));
        if (!wait_alike(lanes, 32)) return false;
      } while (lanes->waits == FOR_WARP);
    }
    if (!wait_alike(threads, THREADS)) return false;
    if (threads->waits == FOR_EVER) return true;
    any_voted = std::any_of(threads, threads + THREADS, [](auto& own) { return own.offered; });
  }
}

// Gives what each lane of the warp passed.
template <class T>
auto meet(T value, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  wait(FOR_WARP, bits, line);
  return [](unsigned lane) { return *reinterpret_cast<T*>(&threads[running / 32 * 32 + lane % 32].shared); };
}

template <class T, class Combine>
T reduce(T value, int line, Combine combine) {
  const auto of_lane = meet(value, line);
  value = of_lane(0);
  for (int lane = 1; lane < 32; lane++) value = combine(value, of_lane(lane));
  return value;
}

}  // namespace host

// ---- CUDA's own functions

#define HERE int line = __builtin_LINE()

auto min(auto a, auto b) { return b < a ? b : a; }
auto max(auto a, auto b) { return b > a ? b : a; }
auto __shfl_sync(unsigned, auto value, int lane, HERE) { return host::meet(value, line)(lane); }
auto __shfl_xor_sync(unsigned, auto value, int mask, HERE) { return host::meet(value, line)(host::running ^ mask); }
auto __shfl_up_sync(unsigned, auto value, unsigned distance, HERE) {
  const auto of_lane = host::meet(value, line);
  return host::running % 32 < distance ? value : of_lane(host::running - distance);
}
inline void __syncwarp(HERE) { host::meet(0, line); }
inline unsigned __reduce_add_sync(unsigned, unsigned value, HERE) { return host::reduce(value, line, std::plus()); }
inline unsigned __reduce_min_sync(unsigned, unsigned value, HERE) {
  return host::reduce(value, line, min<unsigned, unsigned>);
}
inline unsigned __reduce_max_sync(unsigned, unsigned value, HERE) {
  return host::reduce(value, line, max<unsigned, unsigned>);
}
inline unsigned __ballot_sync(unsigned, bool vote, HERE) {
  return __reduce_add_sync(0, unsigned(vote) << host::running % 32, line);
}
inline bool __any_sync(unsigned, bool vote, HERE) { return __ballot_sync(0, vote, line); }
inline bool __all_sync(unsigned, bool vote, HERE) { return !__any_sync(0, !vote, line); }
inline unsigned atomicAdd(unsigned* word, unsigned value) { return (*word += value) - value; }
inline void __threadfence_system() {}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __cvta_generic_to_shared(const void* at) { return static_cast<const char*>(at) - tiles_and_scratch; }
inline void* __cvta_shared_to_generic(unsigned offset) { return tiles_and_scratch + offset; }
#define __logf logf
#define __nanosleep(ns) void()
using std::isfinite;

// These are named only by code that is not run here.
void __syncthreads();
unsigned __vmaxu2(unsigned, unsigned);
float rsqrtf(float);

// ---- In place of those of base/ptx.cuh, which tests/host_warps.py finds by this macro

#define STAND_IN inline

STAND_IN unsigned thread_id() { return host::running; }
STAND_IN float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
STAND_IN unsigned long long now_ns() {  // a second passes whenever anyone looks
  static unsigned long long time;
  return time += 1'000'000'000;
}
STAND_IN unsigned stamp_ns() { return 0; }
STAND_IN void await_copies() {}
STAND_IN unsigned acquire_global(const unsigned* word) { return *word; }
STAND_IN unsigned acquire_shared(const unsigned*) { return 0; }  // there is no signaller to wait for
STAND_IN void release_increment(unsigned* word) { ++*word; }
STAND_IN unsigned load_at_system_scope(const unsigned* word) { return *word; }
STAND_IN unsigned acquire_at_system_scope(const unsigned* word) { return *word; }
STAND_IN void store_at_system_scope(unsigned* word, unsigned value) { *word = value; }
template <int, int>
STAND_IN void barrier() {
  host::wait(host::FOR_BLOCK);
}
template <int, int>
STAND_IN bool barrier_any(bool vote) {
  return host::wait(host::FOR_BLOCK, vote), host::any_voted;
}
