// Draws a token by temperature, top-k and top-p, on one SM. mpkspec/ir/sampling.py is the twin, with the same noise.
//
// The draw is a race, which the kept token with the least delay over probability wins. Kept tokens are those at
// or above a floor. Everything is added up in integers, so that the order of threads changes nothing.
#pragma once
#include "base/argmax.cuh"
#include "kernel/columns.cuh"

// Shape gives columns and segment, as for shortlist(), and how many contenders can be listed in shared memory.
template <class Shape>
struct Draw {
  static constexpr int SEGMENTS = ceil_div(Shape::columns, Shape::segment), BINS = 256;
  static constexpr float LEAST_EXPONENT = -30.0f;  // no delay is short enough for a token further down to win
  using Segment = Span<32, 4, Shape::segment / 128>;
  static_assert(BINS == WORKERS);

  struct Heat {
    u64 mass;    // of its tokens, where the best has 2 ** 38
    u64 winner;  // the bits of its time, then its token
  };

  struct Scratch {
    uint2 listed[Shape::listed];  // rank and token
    Heat of_warp[WARPS];
    u32 bins[2 + 4][BINS], count;  // for each byte of each keep_top()
  };

  enum Source { SEGMENT_BESTS, ROW, LIST };

  Scratch& scratch;
  const float* logits;
  const float2* candidates;
  float top, temperature;
  u32 inner_key, outer_key, floor;
  Source source;

  // Gives some thread each (rank, token, true) of the source that reaches the floor. Others may come with false, so
  // that a visitor without branches can work on four at once.
  template <class Visit>
  INLINE void each_contender(Visit visit) const {
    if (source != ROW) {
#pragma unroll 1
      for (u32 i = thread_id(); i < (source == LIST ? scratch.count : SEGMENTS); i += WORKERS) {
        const uint2 entry = source == LIST ? scratch.listed[i] : uint2{rank_of(candidates[i].x), 0};
        visit(entry.x, entry.y, entry.x >= floor);
      }
      return;
    }
    const float least = logit_of(floor);
#pragma unroll 1
    for (int base = 0, turn = 0; base < SEGMENTS; base += 32) {
      const int own = base + lane_id();
      const bool reaches = own < SEGMENTS && rank_of(candidates[own].x) >= floor;
      const u32 live = __ballot_sync(ALL_LANES, reaches), before = turn + __popc(live & ((1u << lane_id()) - 1));
      turn += __popc(live);
#pragma unroll 1
      for (u32 left = __ballot_sync(ALL_LANES, reaches && before % WARPS == warp_id()); left; left &= left - 1) {
        const int first = (base + __ffs(left) - 1) * Shape::segment;
        const Segment span{0, first, min(Shape::segment, Shape::columns - first)};
        auto values = span.load(logits + first);
        // The values move down through their registers, which keeps the code to one packet's.
#pragma unroll 1
        for (int at = span.offset(0); at < span.count; at += 32 * 4) {
          if (fmaxf(fmaxf(values.at[0], values.at[1]), fmaxf(values.at[2], values.at[3])) >= least)
#pragma unroll
            for (int i = 0; i < 4; i++)
              visit(rank_of(values.at[i]), first + at + i, at + i < span.count && rank_of(values.at[i]) >= floor);
#pragma unroll
          for (int i = 4; i < Segment::N; i++) values.at[i - 4] = values.at[i];
        }
      }
    }
  }

  // Raises the floor to the leading bytes of the source's k-th rank, if it has so many. `bins` are all zero.
  INLINE void keep_top(u32 k, int bytes, u32* bins) {
    u32 prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 32 - 8 * bytes; shift -= 8, bins += BINS) {
      each_contender([&](u32 rank, u32, bool counts) INLINED {
        if (counts && (rank ^ prefix) >> shift < BINS) atomicAdd(&bins[~rank >> shift & (BINS - 1)], 1);
      });
      sync_workers();
      u32 own[8], sum = 0;  // a lane has eight bins, and the highest come first
#pragma unroll
      for (int i = 0; i < 8; i++) sum += own[i] = bins[lane_id() * 8 + i];
      u32 through = sum;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2)
        if (const u32 lower = __shfl_up_sync(ALL_LANES, through, distance); lane_id() >= distance) through += lower;
      if (!__any_sync(ALL_LANES, through >= k)) return;
      u32 passed = 0, above = 0;  // the bins that end before the k-th, and what they hold
      through -= sum;
#pragma unroll
      for (int i = 0; i < 8; i++)
        if ((through += own[i]) < k) passed++, above += own[i];
      k -= __reduce_add_sync(ALL_LANES, above);
      prefix |= (BINS - 1 - __reduce_add_sync(ALL_LANES, passed)) << shift;
      floor = max(floor, prefix);
    }
  }

  INLINE void list_if_few() {
    source = ROW;
    each_contender([&](u32 rank, u32 token, bool counts) INLINED {
      if (const u32 at = counts ? atomicAdd(&scratch.count, 1) : ~0u; at < Shape::listed) scratch.listed[at] = {rank, token};
    });
    sync_workers();
    if (scratch.count <= Shape::listed) source = LIST;
  }

  // Minus log(1 - uniform). The hardware's logarithm is too coarse for the short ones, which are those that win.
  INLINE float delay_of(u32 token) const {
    const float u = (scramble(scramble(token + inner_key) ^ outer_key) + 0.5f) * 0x1p-32f;
    return u < 0x1p-5f ? u * (1.0f + u * (0.5f + u * (1.0f / 3 + u * 0.25f))) : -__logf(fmaxf(1.0f - u, 0x1p-32f));
  }

  INLINE Heat race() {
    u64 mass = 0, winner = ~0ull;
    const float slope = __fdividef(LOG2_E, temperature);
    each_contender([&](u32 rank, u32 token, bool counts) INLINED {
      const float chance = counts ? fast_exp2((logit_of(rank) - top) * slope) : 0.0f;
      mass += u64(chance * 0x1p38f);
      winner = min(winner, u64(__float_as_uint(__fdividef(delay_of(token), chance))) << 32 | token);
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
    floor = rank_of(fmaxf(top + LEAST_EXPONENT * temperature, -0x1.fffffep127f));
    source = top_k ? SEGMENT_BESTS : ROW;
    if (top_k) {
#pragma unroll
      for (auto& bins : scratch.bins) bins[thread_id()] = 0;
      scratch.count = 0;
      sync_workers();
      // Roughly the k-th of the segments' bests is a floor that few other logits reach.
#pragma unroll 1
      for (int round = 0; round < 2; round++) {
        if (round) list_if_few();
        keep_top(top_k, 2 + 2 * round, scratch.bins[2 * round]);
      }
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
INLINE u32 draw(Worker& worker, const float* logits, const float* candidates, float top, u64 seed, u32 position) {
  using D = Draw<Shape>;
  const Launch& launch = worker.launch;
  const u32 inner = scramble(scramble(u32(seed) + 0x9E3779B9u) + position);
  const u32 outer = scramble(inner ^ scramble(u32(seed >> 32) + 0x7F4A7C15u));
  D self{worker.scratch<typename D::Scratch>(), logits, reinterpret_cast<const float2*>(candidates), top, launch.temperature, inner, outer};
  return self.run(launch.top_k, launch.top_p);
}
