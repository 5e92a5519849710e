// Gumbel-max sampling with temperature, top-k and top-p. mpkspec/ir/sampling.py is the twin, with the same noise.
//
// Each kept token gets exponential noise, and the one with the least noise over probability wins. Kept tokens are those
// at or above a floor. Masses are added up in integers, so that the order of threads changes nothing.
#pragma once
#include "base/argmax.cuh"
#include "kernel/columns.cuh"

// Fixed by the seed, the position and the token.
struct Noise {
  u32 inner_key, outer_key;

  INLINE explicit Noise(const Output& output) {
    inner_key = scramble(scramble(u32(output.sampling.seed) + 0x9E3779B9u) + output.position);
    outer_key = scramble(inner_key ^ scramble(u32(output.sampling.seed >> 32) + 0x7F4A7C15u));
  }

  // Minus log(1 - uniform). The hardware's logarithm is too coarse for the small ones, which are those that win.
  INLINE float of(u32 token) const {
    const float u = (scramble(scramble(token + inner_key) ^ outer_key) + 0.5f) * 0x1p-32f;
    return u < 0x1p-5f ? u * (1.0f + u * (0.5f + u * (1.0f / 3 + u * 0.25f))) : -__logf(fmaxf(1.0f - u, 0x1p-32f));
  }
};

// What shortlist() finds in one segment of the vocabulary. The last three are for sampling without top-k, and take the
// segment's best token to have a probability of 1.
struct alignas(16) Candidate {
  float logit, token;  // the best
  float mass, winner_score, winner;
};

static_assert(sizeof(Candidate) == CANDIDATE_COLUMNS * sizeof(float));

INLINE float slope_of(float temperature) { return __fdividef(LOG2_E, temperature); }
INLINE u64 score_and_token(float score, u32 token) { return u64(__float_as_uint(score)) << 32 | token; }

// Shape gives columns and segment, as for shortlist(), and how many contenders can be listed in shared memory.
template <class Shape>
struct Sampler {
  static constexpr int SEGMENTS = ceil_div(Shape::columns, Shape::segment), BINS = 256;
  static constexpr float LEAST_EXPONENT = -30.0f;  // no noise is small enough for a token further down to win
  using Segment = Span<32, 4, Shape::segment / 128>;
  static_assert(BINS == WORKERS);

  struct Round {
    u64 mass;    // of its tokens, where the best has 2 ** 38
    u64 winner;  // the bits of its score, then its token
  };

  struct Scratch {
    uint2 listed[Shape::listed];  // rank and token
    Round of_warp[WARPS];
    u32 bins[2 + 4][BINS], count;  // for each byte of each keep_top()
  };

  enum Source { SEGMENT_BESTS, ROW, LIST };

  Scratch& scratch;
  const float* logits;
  const Candidate* candidates;
  float top, temperature;
  Noise noise;
  u32 floor;
  Source source;

  // Gives some thread each (rank, token, true) of the source that reaches the floor. Others may come with false, so
  // that a visitor without branches can work on four at once.
  template <class Visit>
  INLINE void each_contender(Visit visit) const {
    if (source != ROW) {
#pragma unroll 1
      for (u32 i = thread_id(); i < (source == LIST ? scratch.count : SEGMENTS); i += WORKERS) {
        const uint2 entry = source == LIST ? scratch.listed[i] : uint2{rank_of(candidates[i].logit), 0};
        visit(entry.x, entry.y, entry.x >= floor);
      }
      return;
    }
    const float least = logit_of(floor);
#pragma unroll 1
    for (int base = 0, turn = 0; base < SEGMENTS; base += 32) {
      const int own = base + lane_id();
      const bool reaches = own < SEGMENTS && rank_of(candidates[own].logit) >= floor;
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
      u32 through = warp_prefix_sum(sum);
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
      if (const u32 at = counts ? atomicAdd(&scratch.count, 1) : ~0u; at < Shape::listed)
        scratch.listed[at] = {rank, token};
    });
    sync_workers();
    if (scratch.count <= Shape::listed) source = LIST;
  }

  INLINE Round of_all_workers(Round own) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
      own.mass += __shfl_xor_sync(ALL_LANES, own.mass, distance);
      own.winner = min(own.winner, __shfl_xor_sync(ALL_LANES, own.winner, distance));
    }
    sync_workers();  // the last round has been read
    if (lane_id() == 0) scratch.of_warp[warp_id()] = own;
    sync_workers();
    Round all{0, ~0ull};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
      all.mass += scratch.of_warp[warp].mass, all.winner = min(all.winner, scratch.of_warp[warp].winner);
    return all;
  }

  // Over the tokens at or above the floor. Their mass alone costs far less than their winner.
  template <bool FINDS_WINNER>
  INLINE Round over_tokens() {
    Round own{0, ~0ull};
    const float slope = slope_of(temperature);
    each_contender([&](u32 rank, u32 token, bool counts) INLINED {
      const float chance = counts ? fast_exp2((logit_of(rank) - top) * slope) : 0.0f;
      own.mass += u64(chance * 0x1p38f);
      if (FINDS_WINNER) own.winner = min(own.winner, score_and_token(__fdividef(noise.of(token), chance), token));
    });
    return of_all_workers(own);
  }

  // Over the whole vocabulary, from what shortlist() found on many SMs.
  INLINE Round over_segments() {
    Round own{0, ~0ull};
#pragma unroll 1
    for (int i = thread_id(); i < SEGMENTS; i += WORKERS) {
      const Candidate candidate = candidates[i];
      if (rank_of(candidate.logit) < floor) continue;
      const float chance = fast_exp2((candidate.logit - top) * slope_of(temperature));
      own.mass += u64(candidate.mass * chance * 0x1p38f);
      own.winner = min(own.winner, score_and_token(__fdividef(candidate.winner_score, chance), candidate.winner));
    }
    return of_all_workers(own);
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
    float limit = 0.0f;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      const Round round = is_first && !top_k ? over_segments() : over_tokens<true>();
      const u32 token = round.winner;
      if (top_p >= 1.0f) return token;
      if (is_first) limit = top_p * round.mass;
      floor = rank_of(logits[token]) + 1;
      if (const u64 mass_above = over_tokens<false>().mass; !mass_above || mass_above < limit) return token;
    }
  }
};
