// Thin wrappers over PTX instructions. No toolkit header is included, so NVRTC alone builds a kernel.
#pragma once

#define INLINE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for lambdas: a real call puts all they capture in memory

using u32 = unsigned;
using u64 = unsigned long long;

struct bf16 {
  unsigned short bits;
};

constexpr u32 ALL_LANES = 0xFFFFFFFFu;
constexpr float LOG2_E = 1.442695041f;

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a < b ? b : a; }

// Whether a counter has reached a target. It stays right when they wrap, while they are under 2^31 apart.
constexpr bool has_reached(u32 counter, u32 target) { return int(counter - target) >= 0; }

// Opaque to the optimiser. Given threadIdx.x, it hoists every kind of task's address arithmetic out
// of the task loop, and then spills it.
INLINE u32 thread_id() {
  u32 id;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  __builtin_assume(id < 1024);
  return id;
}

INLINE int lane_id() { return thread_id() % 32; }
INLINE int warp_id() { return thread_id() / 32; }
// Tells the compiler that a value is the same in every lane, so that a branch on it keeps the warp whole.
INLINE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
INLINE float minus_infinity() { return __uint_as_float(0xFF800000u); }
INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void leave_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Copies a word from global to shared memory, by way of no register.
INLINE void start_copy(u32* shared, const u32* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Numbers

INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float to_float(float value) { return value; }
INLINE float to_float(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
INLINE void assign(float& target, float value) { target = value; }
INLINE void assign(bf16& target, float value) { target.bits = pack_bf16(value, 0.0f); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Over each run of LANES lanes. The whole warp calls it.
template <int LANES = 32>
INLINE float warp_sum(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Among each four lanes: lane i's word j becomes lane j's word i. The whole warp calls it.
INLINE void transpose_in_quads(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2)
#pragma unroll
    for (int low = 0; low < 4; low++)
      if (!(low & distance)) {
        const bool is_high = lane_id() & distance;
        const u32 got = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[low + distance], distance);
        words[low] = is_high ? got : words[low], words[low + distance] = is_high ? words[low + distance] : got;
      }
}

// The sum over this lane and those below it.
INLINE u32 warp_prefix_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const u32 lower = __shfl_up_sync(ALL_LANES, value, distance); lane_id() >= distance) value += lower;
  return value;
}

INLINE u32 scramble(u32 x) {
  x = (x ^ x >> 16) * 0x9E3779B1u;
  x = (x ^ x >> 15) * 0x85EBCA77u;
  return x ^ x >> 16;
}

// ---- Time

INLINE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// The low word, which wraps every 4.3 s.
INLINE u32 stamp_ns() {
  u32 time;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
  return time;
}

// ---- Ordering

// Whose stores a hand-off must see. The emitted source makes it "sys" where ranks may be on several GPUs.
#ifndef HANDOFF_SCOPE
#define HANDOFF_SCOPE "gpu"
#endif

INLINE u32 acquire_global(const u32* word) {
  u32 value;
  asm volatile("ld.acquire." HANDOFF_SCOPE ".global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

INLINE void release_increment(u32* word) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(word) : "memory");
}

// Counts from 0 to `most` and round again, with both a release and an acquire. Returns the count before.
INLINE u32 count_arrival(u32* word, u32 most) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(most) : "memory");
  return before;
}

INLINE u32 acquire_shared(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(word)) : "memory");
  return value;
}

INLINE void release_shared(u32* word, u32 value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(word)), "r"(value) : "memory");
}

// For the host's memory, or a peer's.
INLINE u32 load_at_system_scope(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

INLINE void store_at_system_scope(u32* word, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

INLINE u32 acquire_at_system_scope(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

INLINE void release_at_system_scope(u32* word, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

// Named barriers, in the form that lets warps arrive from different places in the code.
template <int ID, int THREADS>
INLINE void barrier() {
  asm volatile("barrier.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}

template <int THREADS>
INLINE void barrier_numbered(u32 id) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

// Counts toward a barrier, and does not wait for it.
template <int THREADS>
INLINE void arrive_numbered(u32 id) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

template <int ID, int THREADS>
INLINE bool barrier_any(bool vote) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(u32(vote)), "n"(ID), "n"(THREADS)
               : "memory");
  return any;
}

// ---- Tensor cores

// sums [16, 8] += a [16, 16] x b [16, 8]. A lane holds sums (lane / 4, 2 * (lane % 4) + {0, 1}), then
// the same two columns eight rows down.
INLINE void mma(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

// Four 8 x 8 matrices; lane 8 * m + r gives the address of row r of matrix m.
INLINE uint4 load_matrices(const bf16* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

INLINE uint4 load_transposed_matrices(const bf16* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

INLINE void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// The opposite of load_transposed_matrices. From sm_90.
INLINE void store_transposed_matrices(void* row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

INLINE uint2 load_two_matrices(const bf16* row) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(m.x), "=r"(m.y)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

INLINE u32 transpose_8x8(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
