// The reduction of a job whose K is split between SMs. Each part adds up and finishes its own share of the rows.
#pragma once
#include "matmul/gemm_loops.cuh"

struct SplitK {
  static constexpr int OCTETS = TILE_OCTETS, SUMS = 4 * OCTETS;

  Worker& worker;
  TileSums& sums;

  // Adds to the first of `sums` the `octets` octets from `first` of the other parts, AT_ONCE parts at a time and always
  // in their order.
  template <int MOST, int AT_ONCE>
  INLINE void add_parts(const float4* first, u32 octets, u32 own_part, u32 parts) {
#pragma unroll 1
    for (u32 done = 0; done + 1 < parts; done += AT_ONCE) {
      float4 terms[AT_ONCE][MOST];
#pragma unroll
      for (int i = 0; i < AT_ONCE * MOST; i++) {
        const u32 other = done + i / MOST, part = other + (other >= own_part), octet = i % MOST;
        terms[i / MOST][octet] =
            part < parts && octet < octets ? __ldcg(first + (part * OCTETS + octet) * WORKERS) : float4{};
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * MOST; i++) {
        const float4 term = terms[i / MOST][i % MOST];
        float* sum = sums + i % MOST * 4;
        sum[0] += term.x, sum[1] += term.y, sum[2] += term.z, sum[3] += term.w;
      }
    }
  }

  // Brings the sums from the octet `first` to the front, as registers cannot be indexed.
  template <int STEP = OCTETS / 2>
  INLINE void move_to_front(u32 first) {
    if (first & STEP)
#pragma unroll
      for (int i = 0; i < smaller(SUMS - 4 * STEP, SUMS / 2 + 4 * STEP); i++) sums[i] = sums[i + 4 * STEP];
    if constexpr (STEP > 1) move_to_front<STEP / 2>(first);
  }

  // Stores this part's sums of the other parts' rows, and narrows the rows to its own. All the parts run at the same
  // time, and no SM writes its slot again until a later wave, by which time all have read it.
  INLINE void reduce(const MatmulJob& job, u32& first_row, u32& rows) {
    const Launch& launch = worker.launch;
    const u32 octets = ceil_div(rows, 8), parts = uniform(job.parts), part = uniform(job.part);
    const u32 first = octets * part / parts, own = octets * (part + 1) / parts - first;
    float4* slots = reinterpret_cast<float4*>(launch.partial_sums) + job.first_partial * OCTETS * WORKERS + thread_id();
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
      if (const float* sum = sums + 4 * octet; octet < octets && octet - first >= own)
        __stcg(slots + (part * OCTETS + octet) * WORKERS, float4{sum[0], sum[1], sum[2], sum[3]});
    const u32 stamp = worker.step * launch.op_count + worker.task().op + 1;
    u32* flags = launch.partial_flags + job.first_partial * EVENT_WORDS;
    sync_workers();
    if (worker.leads()) release_global(flags + part * EVENT_WORDS, stamp);
    move_to_front(first);
    if (own && thread_id() < parts && thread_id() != part && !worker.missed)
      if (!poll(launch.deadline_ns, [&] { return acquire_global(flags + thread_id() * EVENT_WORDS) == stamp; }))
        worker.missed = FAULT_RING;
    sync_workers();
    slots += first * WORKERS;
    if (own <= 1) add_parts<1, 15>(slots, own, part, parts);
    else if (own <= 4) add_parts<smaller(4, OCTETS / 2), 3>(slots, own, part, parts);
    else if (OCTETS > 8) add_parts<OCTETS / 2, 1>(slots, own, part, parts);
    first_row += first * 8, rows = own ? min(own * 8, rows - first * 8) : 0;
  }
};
