// The reduction of a job whose K is split between SMs. Each part adds up and finishes its own share of the rows.
#pragma once
#include "matmul/gemm_loops.cuh"

// Four sums, each of which has given its lowest byte to a stamp that names the step and the op. They keep 16
// significant bits. A packet is stored and loaded whole, so it is its own flag, which saves a fence and a trip to L2.
struct alignas(16) StampedSums {
  u32 words[4];

  INLINE static StampedSums of(const float* sums, u32 stamp) {
    StampedSums own;
#pragma unroll
    for (int i = 0; i < 4; i++)  // were the sums cast to integers first, ptxas would serialise the wgmmas
      asm volatile("prmt.b32 %0, %1, %2, %3;" : "=r"(own.words[i]) : "f"(sums[i]), "r"(stamp), "r"(0x3214 + i));
    return own;
  }

  INLINE u32 stamp() const {
    return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
  }
  INLINE float sum(int i) const { return __uint_as_float(words[i] & ~0xFFu); }

  // One access of 128 bits is atomic, where a vector of four words need not be.
  INLINE void store(StampedSums* to) const {
    asm volatile(
        "{ .reg .b64 low, high; .reg .b128 all; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4};"
        "  mov.b128 all, {low, high}; st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(to),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }

  INLINE void load(const StampedSums* from) {
    asm volatile(
        "{ .reg .b64 low, high; .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%4];"
        "  mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "l"(from));
  }
};

struct SplitK {
  static constexpr int OCTETS = TILE_OCTETS, SUMS = 4 * OCTETS;

  Worker& worker;
  TileSums& sums;
  const u32 stamp = worker.step * worker.launch.op_count + worker.task().op + 1;  // a launch begins with all at 0

  // Adds to the first of `sums` the `octets` octets from `first` of the other parts, AT_ONCE parts at a time and always
  // in their order.
  template <int MOST, int AT_ONCE>
  INLINE void add_parts(const StampedSums* first, u32 octets, u32 own_part, u32 parts) {
#pragma unroll 1
    for (u32 done = 0; done + 1 < parts && !worker.missed; done += AT_ONCE) {
      auto part_of = [&](int i) INLINED { return done + i / MOST + (done + i / MOST >= own_part); };
      StampedSums terms[AT_ONCE * MOST] = {};
      u32 missing = 0;  // a bit for each of the terms
#pragma unroll
      for (int i = 0; i < AT_ONCE * MOST; i++) missing |= (part_of(i) < parts && i % MOST < octets) << i;
      auto load_missing = [&]() INLINED {
#pragma unroll
        for (int i = 0; i < AT_ONCE * MOST; i++)
          if (missing >> i & 1) terms[i].load(first + (part_of(i) * OCTETS + i % MOST) * WORKERS);
#pragma unroll
        for (int i = 0; i < AT_ONCE * MOST; i++)
          if (terms[i].stamp() == stamp) missing &= ~(1 << i);
        return !missing;
      };
      if (!poll(worker.launch.deadline_ns, load_missing)) worker.missed = FAULT_RING;
#pragma unroll
      for (int i = 0; i < AT_ONCE * MOST * 4; i++) sums[i % (4 * MOST)] += terms[i / 4].sum(i % 4);
    }
    __syncwarp();
  }

  // Brings the sums from the octet `first` to the front, as registers cannot be indexed.
  template <int STEP = OCTETS / 2>
  INLINE void move_to_front(u32 first) {
    if (first & STEP)
#pragma unroll
      for (int i = 0; i < smaller(SUMS - 4 * STEP, SUMS / 2 + 4 * STEP); i++) sums[i] = sums[i + 4 * STEP];
    if constexpr (STEP > 1) move_to_front<STEP / 2>(first);
  }

  // Stores this part's sums of the other parts' rows, and brings those of its own to the front. All the parts run at
  // the same time, and no SM writes its slot again until a later wave, by which time all have read it.
  INLINE void reduce(const MatmulJob& job) {
    const u32 octets = ceil_div(uniform(job.rows), 8), parts = uniform(job.parts), part = uniform(job.part);
    const u32 first = uniform(job.rows_before) / 8, own = ceil_div(uniform(job.written_rows), 8);
    StampedSums* slots =
        reinterpret_cast<StampedSums*>(worker.launch.partial_sums) + job.first_partial * OCTETS * WORKERS + thread_id();
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
      if (octet < octets && octet - first >= own)
        StampedSums::of(sums + 4 * octet, stamp).store(slots + (part * OCTETS + octet) * WORKERS);
    move_to_front(first);
    slots += first * WORKERS;
    if (own <= 1) add_parts<1, 15>(slots, own, part, parts);
    else if (own <= 4) add_parts<smaller(4, OCTETS / 2), 3>(slots, own, part, parts);
    else if (OCTETS > 8) add_parts<OCTETS / 2, 1>(slots, own, part, parts);
#pragma unroll
    for (int i = SUMS / 2; i < SUMS; i++) sums[i] = 0.0f;  // which frees their registers for all the above
  }
};
