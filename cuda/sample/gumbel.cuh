// Gumbel-max sampling with temperature, min-p, top-k and top-p. mpkspec/ir/sampling.py is the twin.
//
// Each kept token gets exponential noise, and its score is that noise divided by its probability. The lowest score
// wins. A token is kept if its logit is at or above a threshold, which min-p, top-k and top-p raise. Probability masses
// are summed across threads in fixed point, so the order of the sum does not matter.
#pragma once
#include "sample/segment.cuh"

// Exponential noise, hashed from the seed, the position and the token.
struct Noise {
  u32 inner_key, outer_key;

  INLINE explicit Noise(const Output& output) {
    inner_key = scramble(scramble(u32(output.sampling.seed) + 0x9E3779B9u) + output.position);
    outer_key = scramble(inner_key ^ scramble(u32(output.sampling.seed >> 32) + 0x7F4A7C15u));
  }

  // -log(1 - u), for a uniform u. Small values are the ones that win, and __logf is too coarse for them, so they use a
  // Taylor series.
  INLINE float of(u32 token) const {
    const float u = (scramble(scramble(token + inner_key) ^ outer_key) + 0.5f) * 0x1p-32f;
    return u < 0x1p-5f ? u * (1.0f + u * (0.5f + u * (1.0f / 3 + u * 0.25f))) : -__logf(fmaxf(1.0f - u, 0x1p-32f));
  }
};

// exp(logit / temperature) is exp2(logit * this).
INLINE float exp2_scale(float temperature) { return __fdividef(LOG2_E, temperature); }
// Orders by score, and ties by the lowest id.
INLINE u64 score_and_token(float score, u32 token) { return u64(__float_as_uint(score)) << 32 | token; }

// All the workers run it, for one output.
struct Sampler {
  static constexpr int BINS = 256;
  static constexpr float LEAST_EXPONENT = -30.0f;  // a token below e^-30 of the best cannot win with any noise
  static_assert(BINS == WORKERS);

  struct Tally {
    u64 mass;    // in fixed point: the likeliest token's is 2^38
    u64 winner;  // from score_and_token()
  };

  struct Scratch {
    uint2 listed[LISTED];  // sort key and token
    Tally of_warp[WARPS];
    u32 bins[2 + 4][BINS], count;  // a histogram for each byte of keep_top()'s two calls; the length of `listed`
  };

  // What is searched: each segment's largest logit, all the logits, or scratch.listed.
  enum Source { SEGMENT_MAXIMA, ROW, LIST };

  Scratch& scratch;
  const float* logits;
  const Candidate* candidates;
  float top, temperature;
  Noise noise;
  u32 threshold;  // a sort key
  Source source;

  // These call visit(key, token, true), on some thread, for each entry of the source that reaches the threshold. They
  // may also pass other entries with false, so that a branch-free visitor can work on four at once.
  template <class Visit>
  INLINE void each_contender(Visit visit) const {
    if (source == ROW) each_in_row([](int) INLINED { return true; }, visit);
    else each_listed(visit);
  }

  template <class Visit>
  INLINE void each_listed(Visit visit) const {
#pragma unroll 1
    for (u32 i = thread_id(); i < (source == LIST ? scratch.count : SEGMENTS); i += WORKERS) {
      const uint2 entry = source == LIST ? scratch.listed[i] : uint2{sort_key(candidates[i].logit), 0};
      visit(entry.x, entry.y, entry.x >= threshold);
    }
  }

  // Skips the segments that are not wanted, or lie wholly below the threshold. The warps take the others in turn.
  template <class IsWanted, class Visit>
  INLINE void each_in_row(IsWanted is_wanted, Visit visit) const {
    const float least = logit_of(threshold);
#pragma unroll 1
    for (int base = 0, turn = 0; base < SEGMENTS; base += 32) {
      const int own = base + lane_id();
      const bool reaches = own < SEGMENTS && sort_key(candidates[own].logit) >= threshold && is_wanted(own);
      const u32 live = __ballot_sync(ALL_LANES, reaches), before = turn + __popc(live & ((1u << lane_id()) - 1));
      turn += __popc(live);
#pragma unroll 1
      for (u32 left = __ballot_sync(ALL_LANES, reaches && before % WARPS == warp_id()); left; left &= left - 1) {
        const Segment span = segment_of(base + __ffs(left) - 1);
        const int first = span.first;
        auto values = span.load(logits + first);
        // Shifting the values down through their registers keeps the loop rolled, and so the code small.
#pragma unroll 1
        for (int at = span.offset(0); at < span.count; at += 32 * 4) {
          if (fmaxf(fmaxf(values.at[0], values.at[1]), fmaxf(values.at[2], values.at[3])) >= least)
#pragma unroll
            for (int i = 0; i < 4; i++)
              visit(sort_key(values.at[i]), first + at + i, at + i < span.count && sort_key(values.at[i]) >= threshold);
#pragma unroll
          for (int i = 4; i < Segment::N; i++) values.at[i - 4] = values.at[i];
        }
      }
    }
  }

  // Radix select: raises the threshold to the top `bytes` bytes of the source's k-th largest key, if it has k entries.
  // `bins` must be all zero.
  INLINE void keep_top(u32 k, int bytes, u32* bins) {
    u32 prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 32 - 8 * bytes; shift -= 8, bins += BINS) {
      each_contender([&](u32 key, u32, bool is_kept) INLINED {
        if (is_kept && (key ^ prefix) >> shift < BINS) atomicAdd(&bins[~key >> shift & (BINS - 1)], 1);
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
      threshold = max(threshold, prefix);
    }
  }

  // Compacts the kept tokens into scratch.listed. If they fit, later passes read only that.
  INLINE void list_if_few() {
    source = ROW;
    each_contender([&](u32 key, u32 token, bool is_kept) INLINED {
      if (const u32 at = is_kept ? atomicAdd(&scratch.count, 1) : ~0u; at < LISTED) scratch.listed[at] = {key, token};
    });
    sync_workers();
    if (scratch.count <= LISTED) source = LIST;
  }

  INLINE Tally of_all_workers(Tally own) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
      own.mass += __shfl_xor_sync(ALL_LANES, own.mass, distance);
      own.winner = min(own.winner, __shfl_xor_sync(ALL_LANES, own.winner, distance));
    }
    sync_workers();  // the last tally has been read
    if (lane_id() == 0) scratch.of_warp[warp_id()] = own;
    sync_workers();
    Tally all{0, ~0ull};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
      all.mass += scratch.of_warp[warp].mass, all.winner = min(all.winner, scratch.of_warp[warp].winner);
    return all;
  }

  // Relative to the likeliest token's.
  INLINE float probability_of(float logit) const { return fast_exp2((logit - top) * exp2_scale(temperature)); }

  INLINE u64 winner_of(const Candidate& candidate) const {
    return score_and_token(__fdividef(candidate.winner_score, probability_of(candidate.logit)), candidate.winner);
  }

  // Reduces shortlist()'s results: the mass of the segments that reach the threshold, and the best of their winners.
  // With `checks_winners`, a winner that is itself below the threshold is left out.
  INLINE Tally over_segments(bool checks_winners) {
    Tally own{0, ~0ull};
#pragma unroll 1
    for (int i = thread_id(); i < SEGMENTS; i += WORKERS) {
      const Candidate candidate = candidates[i];
      if (sort_key(candidate.logit) < threshold) continue;
      own.mass += u64(candidate.mass * probability_of(candidate.logit) * 0x1p38f);
      if (!checks_winners || sort_key(logits[u32(candidate.winner)]) >= threshold)
        own.winner = min(own.winner, winner_of(candidate));
    }
    return of_all_workers(own);
  }

  // The mass and the winner of the kept tokens. `known` is the best kept winner of a segment, or ~0 for none. Given
  // one, only the few segments with a better winner are read, and the mass covers only those.
  INLINE Tally over_tokens(u64 known) {
    Tally own{0, known};
    auto visit = [&](u32 key, u32 token, bool is_kept) INLINED {
      const float probability = is_kept ? probability_of(logit_of(key)) : 0.0f;
      own.mass += u64(probability * 0x1p38f);
      own.winner = min(own.winner, score_and_token(__fdividef(noise.of(token), probability), token));
    };
    auto may_win = [&](int segment) INLINED { return known == ~0ull || winner_of(candidates[segment]) < known; };
    if (source == ROW) each_in_row(may_win, visit);
    else each_listed(visit);
    return of_all_workers(own);
  }

  // This thread's share of the kept mass. A flat distribution needs every logit, so a warp loads one segment while it
  // sums another.
  INLINE float mass_in_row() const {
    float mass = 0.0f;
#pragma unroll 1
    for (int base = warp_id(); base < SEGMENTS; base += WORKERS) {
      const int own = base + lane_id() * WARPS;
      u32 left = __ballot_sync(ALL_LANES, own < SEGMENTS && sort_key(candidates[own].logit) >= threshold);
      Segment span{0, 0, 0};
      SegmentValues values{};
#pragma unroll 1
      do {
        const Segment next = left ? segment_of(base + (__ffs(left) - 1) * WARPS) : Segment{0, 0, 0};
        const SegmentValues loaded = next.load(logits + next.first);
        mass += mass_in(span, values, logit_of(threshold), top, exp2_scale(temperature));
        span = next, values = loaded, left &= left - 1;
      } while (span.count);
    }
    return mass;
  }

  // The mass of the kept tokens. It needs no noise, so it costs far less than over_tokens().
  INLINE u64 kept_mass() {
    Tally own{0, ~0ull};
    auto add = [&](u32 key, u32, bool is_kept)
                   INLINED { own.mass += is_kept ? u64(probability_of(logit_of(key)) * 0x1p38f) : 0; };
    if (source == ROW) own.mass = mass_in_row() * 0x1p38f;
    else each_listed(add);
    return of_all_workers(own).mass;
  }

  INLINE u32 run(float min_p, u32 top_k, float top_p) {
    const float least_exponent = fminf(fmaxf(__logf(min_p), LEAST_EXPONENT), 0.0f);
    threshold = sort_key(fmaxf(top + least_exponent * temperature, -LARGEST_FLOAT));
    source = top_k ? SEGMENT_MAXIMA : ROW;
    if (top_k) {
#pragma unroll
      for (auto& bins : scratch.bins) bins[thread_id()] = 0;
      scratch.count = 0;
      sync_workers();
      // The first pass finds a lower bound from the segments' maxima, which few other logits reach. The second is
      // exact.
#pragma unroll 1
      for (int pass = 0; pass < 2; pass++) {
        if (pass) list_if_few();
        keep_top(top_k, 2 + 2 * pass, scratch.bins[2 * pass]);
      }
    }
    // Top-p by rejection: a winner is in the nucleus unless the likelier tokens already have a mass of p. If they do,
    // the winner among those is tried next.
    float limit = 0.0f;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      const bool is_cut = !is_first || min_p > 0.0f;  // so a segment's winner may be below the threshold
      Tally tally = top_k ? Tally{0, ~0ull} : over_segments(is_cut);
      if (top_k || is_cut) tally = over_tokens(tally.winner);
      const u32 token = tally.winner;
      if (top_p >= 1.0f) return token;
      if (is_first) limit = top_p * (is_cut && !top_k ? kept_mass() : tally.mass);
      threshold = sort_key(logits[token]) + 1;
      if (const u64 mass_above = kept_mass(); !mass_above || mass_above < limit) return token;
    }
  }
};
