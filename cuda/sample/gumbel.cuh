// Gumbel-max sampling with temperature, min-p, top-k and top-p. mpkspec/ir/sampling.py is the twin.
//
// Each kept token gets exponential noise, and the one with the least noise over probability wins. Kept tokens are those
// at or above a floor. Masses pass between threads as integers, so that the order of threads changes nothing.
#pragma once
#include "sample/segment.cuh"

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

INLINE float slope_of(float temperature) { return __fdividef(LOG2_E, temperature); }
INLINE u64 score_and_token(float score, u32 token) { return u64(__float_as_uint(score)) << 32 | token; }

// All the workers run it, for one output.
struct Sampler {
  static constexpr int BINS = 256;
  static constexpr float LEAST_EXPONENT = -30.0f;  // no noise is small enough for a token further down to win
  static_assert(BINS == WORKERS);

  struct Round {
    u64 mass;    // of its tokens, where the best has 2 ** 38
    u64 winner;  // the bits of its score, then its token
  };

  struct Scratch {
    uint2 listed[LISTED];  // rank and token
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

  // These give some thread each (rank, token, true) of the source that reaches the floor. Others may come with false,
  // so that a visitor without branches can work on four at once.
  template <class Visit>
  INLINE void each_contender(Visit visit) const {
    if (source == ROW) each_in_row([](int) INLINED { return true; }, visit);
    else each_listed(visit);
  }

  template <class Visit>
  INLINE void each_listed(Visit visit) const {
#pragma unroll 1
    for (u32 i = thread_id(); i < (source == LIST ? scratch.count : SEGMENTS); i += WORKERS) {
      const uint2 entry = source == LIST ? scratch.listed[i] : uint2{rank_of(candidates[i].logit), 0};
      visit(entry.x, entry.y, entry.x >= floor);
    }
  }

  // In the segments that are wanted.
  template <class IsWanted, class Visit>
  INLINE void each_in_row(IsWanted is_wanted, Visit visit) const {
    const float least = logit_of(floor);
#pragma unroll 1
    for (int base = 0, turn = 0; base < SEGMENTS; base += 32) {
      const int own = base + lane_id();
      const bool reaches = own < SEGMENTS && rank_of(candidates[own].logit) >= floor && is_wanted(own);
      const u32 live = __ballot_sync(ALL_LANES, reaches), before = turn + __popc(live & ((1u << lane_id()) - 1));
      turn += __popc(live);
#pragma unroll 1
      for (u32 left = __ballot_sync(ALL_LANES, reaches && before % WARPS == warp_id()); left; left &= left - 1) {
        const Segment span = segment_of(base + __ffs(left) - 1);
        const int first = span.first;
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
      if (const u32 at = counts ? atomicAdd(&scratch.count, 1) : ~0u; at < LISTED) scratch.listed[at] = {rank, token};
    });
    sync_workers();
    if (scratch.count <= LISTED) source = LIST;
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

  INLINE float chance_of(float logit) const { return fast_exp2((logit - top) * slope_of(temperature)); }

  INLINE u64 winner_of(const Candidate& candidate) const {
    return score_and_token(__fdividef(candidate.winner_score, chance_of(candidate.logit)), candidate.winner);
  }

  // From what shortlist() found on many SMs: the mass of the segments that reach the floor, and the best of their
  // winners. With `checks_winners`, one that is itself under the floor is left out.
  INLINE Round over_segments(bool checks_winners) {
    Round own{0, ~0ull};
#pragma unroll 1
    for (int i = thread_id(); i < SEGMENTS; i += WORKERS) {
      const Candidate candidate = candidates[i];
      if (rank_of(candidate.logit) < floor) continue;
      own.mass += u64(candidate.mass * chance_of(candidate.logit) * 0x1p38f);
      if (!checks_winners || rank_of(logits[u32(candidate.winner)]) >= floor)
        own.winner = min(own.winner, winner_of(candidate));
    }
    return of_all_workers(own);
  }

  // Over the tokens at or above the floor. If one of those is the `known` winner of its segment, only a segment with a
  // better winner can hold a better token. Few have one, and the mass is then of those alone.
  INLINE Round over_tokens(u64 known) {
    Round own{0, known};
    auto visit = [&](u32 rank, u32 token, bool counts) INLINED {
      const float chance = counts ? chance_of(logit_of(rank)) : 0.0f;
      own.mass += u64(chance * 0x1p38f);
      own.winner = min(own.winner, score_and_token(__fdividef(noise.of(token), chance), token));
    };
    auto may_win = [&](int segment) INLINED { return known == ~0ull || winner_of(candidates[segment]) < known; };
    if (source == ROW) each_in_row(may_win, visit);
    else each_listed(visit);
    return of_all_workers(own);
  }

  // This thread's share. A flat distribution needs every logit, so a warp loads one segment while it sums another.
  INLINE float mass_in_row() const {
    float mass = 0.0f;
#pragma unroll 1
    for (int base = warp_id(); base < SEGMENTS; base += WORKERS) {
      const int own = base + lane_id() * WARPS;
      u32 left = __ballot_sync(ALL_LANES, own < SEGMENTS && rank_of(candidates[own].logit) >= floor);
      Segment span{0, 0, 0};
      SegmentValues values{};
#pragma unroll 1
      do {
        const Segment next = left ? segment_of(base + (__ffs(left) - 1) * WARPS) : Segment{0, 0, 0};
        const SegmentValues loaded = next.load(logits + next.first);
        mass += mass_in(span, values, logit_of(floor), top, slope_of(temperature));
        span = next, values = loaded, left &= left - 1;
      } while (span.count);
    }
    return mass;
  }

  // Of the tokens at or above the floor. It costs far less than their winner.
  INLINE u64 mass_from_floor() {
    Round own{0, ~0ull};
    auto add = [&](u32 rank, u32, bool counts)
                   INLINED { own.mass += counts ? u64(chance_of(logit_of(rank)) * 0x1p38f) : 0; };
    if (source == ROW) own.mass = mass_in_row() * 0x1p38f;
    else each_listed(add);
    return of_all_workers(own).mass;
  }

  INLINE u32 run(float min_p, u32 top_k, float top_p) {
    const float least_exponent = fminf(fmaxf(__logf(min_p), LEAST_EXPONENT), 0.0f);
    floor = rank_of(fmaxf(top + least_exponent * temperature, -LARGEST_FLOAT));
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
      const bool is_cut = !is_first || min_p > 0.0f;  // so a segment's winner may be under the floor
      Round round = top_k ? Round{0, ~0ull} : over_segments(is_cut);
      if (top_k || is_cut) round = over_tokens(round.winner);
      const u32 token = round.winner;
      if (top_p >= 1.0f) return token;
      if (is_first) limit = top_p * (is_cut && !top_k ? mass_from_floor() : round.mass);
      floor = rank_of(logits[token]) + 1;
      if (const u64 mass_above = mass_from_floor(); !mass_above || mass_above < limit) return token;
    }
  }
};
