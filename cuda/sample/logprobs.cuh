// The log-probabilities of an output's token and of the likeliest ones, by the model's own logits.
#pragma once
#include "sample/segment.cuh"

INLINE void summarise_raw(const Segment& span, const SegmentValues& logits, Candidate& found) {
  const Best best = best_in(span, logits);
  found.raw_logit = best.logit(), found.raw_token = best.token;
  found.raw_mass = warp_sum(mass_in(span, logits, -LARGEST_FLOAT, best.logit(), LOG2_E));
}

// An entry packs a logit's sort key and its token. Entries order by logit, and ties by the lowest id. 0 means none.
INLINE u64 entry_of(u32 key, u32 token) { return u64(key) << 32 | ~token; }
INLINE u32 token_in(u64 entry) { return ~u32(entry); }
INLINE float logit_in(u64 entry) { return logit_of(entry >> 32); }

// The largest of the segments' maxima that is below `ceiling`, as an entry.
INLINE u64 best_segment_below(const Candidate* candidates, u64 ceiling) {
  Best best;
#pragma unroll 4
  for (int i = lane_id(); i < SEGMENTS; i += 32) {
    const float logit = candidates[i].raw_logit, token = candidates[i].raw_token;
    if (entry_of(sort_key(logit), token) < ceiling) best.offer(logit, token);
  }
  best = best.of_warp();
  return entry_of(best.key, best.token);
}

// Removes a token from a segment's keys. Returns the entry of the best that is left, or 0.
INLINE u64 best_without(const Segment& span, u32 (&keys)[Segment::N], u32 token) {
  const u32 first = span.first + span.offset(0), removed = token - first;
  Best best;
#pragma unroll
  for (int i = 0; i < Segment::N; i++) {
    if (removed == distance_of(i)) keys[i] = 0;
    if (keys[i] > best.key) best.key = keys[i], best.token = distance_of(i);
  }
  best = Best{best.key, first + best.token}.of_warp();
  return best.key ? entry_of(best.key, best.token) : 0;
}

// Gives lane i the entry of the i-th likeliest token, for i < count. Segments are visited in descending order of their
// maxima, so at most `count` of them are read.
INLINE u64 likeliest(const float* logits, const Candidate* candidates, u64 best, int count) {
  u64 own = 0, least = 0;
#pragma unroll 1
  for (u64 head = best; head > least; head = best_segment_below(candidates, head)) {
    const Segment span = segment_of(token_in(head) / SEGMENT);
    const SegmentValues values = span.load(logits + span.first);
    u32 keys[Segment::N];
#pragma unroll
    for (int i = 0; i < Segment::N; i++) keys[i] = has_token(span, i) ? sort_key(values.at[i]) : 0;
#pragma unroll 1
    for (u64 entry = head; entry > least; entry = best_without(span, keys, token_in(entry))) {
      const u64 before = __shfl_up_sync(ALL_LANES, own, 1);
      if (own < entry) own = lane_id() && before < entry ? before : entry;
      least = __shfl_sync(ALL_LANES, own, count - 1);
    }
  }
  return own;
}

// One warp calls it. `to` is in host memory.
INLINE void report_logprobs(Logprobs& to, const float* logits, const Candidate* candidates, u32 token, int count) {
  static_assert(TOP_LOGPROBS <= 32);
  const u64 best = best_segment_below(candidates, ~0ull);
  const float top = logit_in(best);
  float mass = 0.0f;
#pragma unroll 4
  for (int i = lane_id(); i < SEGMENTS; i += 32)
    mass += candidates[i].raw_mass * fast_exp2((candidates[i].raw_logit - top) * LOG2_E);
  const float log_mass = logf(warp_sum(mass));
  if (lane_id() == 0) to.token = token, to.logprob = logits[token] - top - log_mass;
  if (count) {
    const u64 own = likeliest(logits, candidates, best, count);
    if (lane_id() < count) to.top_token[lane_id()] = token_in(own), to.top[lane_id()] = logit_in(own) - top - log_mass;
  }
  __threadfence_system();  // the host reads these once it has the step's results
}
