// Draws a token by temperature, top-k and top-p, on one SM. mpkspec/ir/sampling.py is the twin, with the same noise.
//
// The draw is a race, which the kept token with the least delay over probability wins. Kept tokens are those at
// or above a floor. Everything is added up in integers, so that the order of threads changes nothing.
#pragma once
#include "best.cuh"
#include "span.cuh"

// Shape gives columns and segment, as for shortlist(), and how many contenders can be listed in shared memory.
template <class Shape>
struct Draw {
  static constexpr int SEGMENTS = ceil_div(Shape::columns, Shape::segment), BINS = 256;
  static constexpr float LEAST_EXPONENT = -30.0f;  // no delay is short enough for a token further down to win
  using Segment = Span<32, 4, Shape::segment / 128>;
  static_assert(BINS == WORKERS && Segment::N == 32);

  struct Heat {
    u64 mass;    // of its tokens, where the best has 2 ** 38
    u64 winner;  // the bits of its time, then its token
  };

  struct Scratch {
    uint2 listed[Shape::listed];  // rank and token
    Heat of_warp[WARPS];
    u32 bins[BINS], count;
  };

  enum Source { SEGMENT_BESTS, ROW, LIST };

  Scratch& scratch;
  const float* logits;
  const float2* candidates;
  float top, temperature;
  u32 inner_key, outer_key, floor;
  Source source;

  // Gives some thread each (rank, token) of the source that reaches the floor.
  template <class Visit>
  INLINE void each_contender(Visit visit) const {
    if (source != ROW) {
#pragma unroll 1
      for (u32 i = thread_id(); i < (source == LIST ? scratch.count : SEGMENTS); i += WORKERS) {
        const uint2 entry = source == LIST ? scratch.listed[i] : uint2{rank_of(candidates[i].x), 0};
        if (entry.x >= floor) visit(entry.x, entry.y);
      }
      return;
    }
#pragma unroll 1
    for (int base = 0, turn = 0; base < SEGMENTS; base += 32) {
      const int own = base + lane_id();
#pragma unroll 1
      for (u32 live = __ballot_sync(ALL_LANES, own < SEGMENTS && rank_of(candidates[own].x) >= floor); live; live &= live - 1) {
        if (turn++ % WARPS != warp_id()) continue;
        const int first = (base + __ffs(live) - 1) * Shape::segment;
        const Segment span{0, first, min(Shape::segment, Shape::columns - first)};
        const auto values = span.load(logits + first);
        u32 reaching = 0;
#pragma unroll
        for (int i = 0; i < Segment::N; i++) reaching |= u32(span.holds(i) && rank_of(values.at[i]) >= floor) << i;
#pragma unroll 1
        for (; reaching; reaching &= reaching - 1) {
          const u32 token = first + span.offset(__ffs(reaching) - 1);
          visit(rank_of(logits[token]), token);
        }
      }
    }
  }

  // Raises the floor to the source's k-th rank, a byte at a time, if it has so many.
  INLINE void keep_top(u32 k) {
    u32 prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      sync_workers();  // the bins have been read
      scratch.bins[thread_id()] = 0;
      sync_workers();
      each_contender([&](u32 rank, u32) INLINED {
        if ((rank ^ prefix) >> shift < BINS) atomicAdd(&scratch.bins[~rank >> shift & (BINS - 1)], 1);
      });
      sync_workers();
      const u32* bins = scratch.bins + lane_id() * 8;  // the highest come first
      u32 own = 0, through;
#pragma unroll
      for (int i = 0; i < 8; i++) own += bins[i];
      through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2)
        if (const u32 lower = __shfl_up_sync(ALL_LANES, through, distance); lane_id() >= distance) through += lower;
      const u32 enough = __ballot_sync(ALL_LANES, through >= k);
      if (!enough) return;
      k -= __shfl_sync(ALL_LANES, through - own, __ffs(enough) - 1);
      u32 bin = (__ffs(enough) - 1) * 8;
#pragma unroll 1
      while (scratch.bins[bin] < k) k -= scratch.bins[bin++];
      prefix |= (BINS - 1 - bin) << shift;
      floor = max(floor, prefix);
    }
  }

  INLINE void list_if_few() {
    source = ROW;
    if (thread_id() == 0) scratch.count = 0;
    sync_workers();
    each_contender([&](u32 rank, u32 token) INLINED {
      if (const u32 at = atomicAdd(&scratch.count, 1); at < Shape::listed) scratch.listed[at] = {rank, token};
    });
    sync_workers();
    if (scratch.count <= Shape::listed) source = LIST;
  }

  INLINE Heat race() {
    u64 mass = 0, winner = ~0ull;
    float best_time = -minus_infinity();
    each_contender([&](u32 rank, u32 token) INLINED {
      const float chance = __expf(__fdividef(logit_of(rank) - top, temperature));
      const float uniform = (scramble(scramble(token + inner_key) ^ outer_key) + 0.5f) * 0x1p-32f;
      mass += u64(chance * 0x1p38f);
      if (uniform * 0.99f > best_time * chance) return;  // a delay is never less than its uniform number
      const float time = -log1pf(-uniform) / chance;
      winner = min(winner, u64(__float_as_uint(time)) << 32 | token), best_time = fminf(best_time, time);
    });
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
      mass += __shfl_xor_sync(ALL_LANES, mass, distance), winner = min(winner, __shfl_xor_sync(ALL_LANES, winner, distance));
    sync_workers();  // the last heat has been read
    if (lane_id() == 0) scratch.of_warp[warp_id()] = {mass, winner};
    sync_workers();
    Heat all{0, ~0ull};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
      all.mass += scratch.of_warp[warp].mass, all.winner = min(all.winner, scratch.of_warp[warp].winner);
    return all;
  }

  INLINE u32 run(u32 top_k, float top_p) {
    floor = rank_of(top + LEAST_EXPONENT * temperature);
    source = top_k ? SEGMENT_BESTS : ROW;
    // The k-th of the segments' bests is a floor that few other logits reach.
#pragma unroll 1
    for (int round = 0; top_k && round < 2; round++) {
      if (round) list_if_few();
      keep_top(top_k);
    }
    // Top-p keeps a winner unless the tokens above it hold the whole of p. Then their own winner is tried.
    u32 token = 0;
    float limit = 0.0f;
#pragma unroll 1
    for (bool is_first = true; is_first || top_p < 1.0f; is_first = false) {
      const Heat heat = race();
      if (is_first) limit = top_p * heat.mass;
      else if (!heat.mass || heat.mass < limit) break;
      token = heat.winner, floor = rank_of(logits[token]) + 1;
    }
    return token;
  }
};

// All the workers call it, with the row's best logit, which is finite. `position` is that of the token drawn.
template <class Shape>
INLINE u32 draw(Worker& worker, const float* logits, const float* candidates, float top, u32 position) {
  using D = Draw<Shape>;
  const Launch& launch = worker.launch;
  const u32 inner = scramble(scramble(u32(launch.seed) + 0x9E3779B9u) + position);
  const u32 outer = scramble(inner ^ scramble(u32(launch.seed >> 32) + 0x7F4A7C15u));
  D self{worker.scratch<typename D::Scratch>(), logits, reinterpret_cast<const float2*>(candidates), top, launch.temperature, inner, outer};
  return self.run(launch.top_k, launch.top_p);
}
