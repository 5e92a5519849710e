// Sampling in two stages: many SMs search a segment of the vocabulary each, and then one chooses for each output.
//
// An output without options passes a single branch in each stage, and loads nothing that options need.
#pragma once
#include "sample/adjust.cuh"
#include "sample/gumbel.cuh"
#include "sample/logprobs.cuh"

INLINE void sample_in_segment(const Segment& span, const SegmentValues& logits, const Output& output,
                              Candidate& found) {
  const Noise noise(output);
  const float scale = exp2_scale(output.sampling.temperature);
  float mass = 0.0f, least = -minus_infinity();
  u32 winner = ~0u;
#pragma unroll
  for (int i = 0; i < Segment::N; i++) {
    const float probability = span.holds(i) ? fast_exp2((logits.at[i] - found.logit) * scale) : 0.0f;
    const float score = __fdividef(noise.of(span.first + span.offset(i)), probability);
    mass += probability;
    if (score < least) least = score, winner = span.first + span.offset(i);
  }
  const u32 least_bits = __reduce_min_sync(ALL_LANES, __float_as_uint(least));
  found.mass = warp_sum(mass), found.winner_score = __uint_as_float(least_bits);
  found.winner = __reduce_min_sync(ALL_LANES, __float_as_uint(least) == least_bits ? winner : ~0u);
}

// Finds the segment's argmax. When sampling without top-k, it also finds the segment's mass and Gumbel-max winner.
INLINE void search_segment(const Segment& span, const SegmentValues& logits, const Output& output, Candidate& found) {
  const Best best = best_in(span, logits);
  found.logit = best.logit(), found.token = best.token;
  if (uniform(output.sampling.temperature > 0.0f && !output.sampling.top_k))
    sample_in_segment(span, logits, output, found);
}

// Returns the raw logits or summarises them, if asked, and then applies the bias, penalties and mask.
INLINE void begin_options(Worker& worker, u32 options, const Segment& span, SegmentValues& logits, Candidate& found) {
  const Output& output = worker.tables().output[span.row];
  if (options & RETURNS_LOGITS) {
    const Rows<float, VOCABULARY> returned{worker.launch.logits + u64(output.logits_row) * VOCABULARY};
    Segment{0, span.first, span.count}.write(returned, logits);
  }
  if (options & RETURNS_LOGPROBS) summarise_raw(span, logits, found);
  if (options & ADJUSTS_LOGITS) adjust(worker, output, options, span, logits);
}

// A warp takes a segment of one output. Shape gives workers, as for rowwise().
template <class Shape, class Logits, class Candidates>
INLINE void shortlist(Worker& worker, Logits logits, Candidates candidates) {
  constexpr int WORKER_COUNT = larger(Shape::workers, 1);
  const int last = ROWS == 1 && live_outputs() ? worker.task().last : live_outputs() * SEGMENTS;
  Output output = worker.tables().output[0];  // with one row, loaded before the wait
  worker.wait_for_event();
#pragma unroll 1
  for (int item = worker.task().first + warp_id() * WORKER_COUNT; item < last; item += WARPS * WORKER_COUNT) {
    const int row = ROWS == 1 ? 0 : item / SEGMENTS, segment = item - row * SEGMENTS;
    if (ROWS > 1) output = worker.tables().output[row];
    const Segment span = segment_of(segment, row);
    SegmentValues values = span.read(logits);
    Candidate found{};
    if (const u32 options = uniform(output.options); __builtin_expect(options, 0))
      begin_options(worker, options, span, values, found);
    search_segment(span, values, output, found);
    if (lane_id() == 0) reinterpret_cast<Candidate*>(candidates[row])[segment] = found;
  }
  worker.publish();
}

// Counts the token for the penalties, and reports log-probabilities. One warp calls it.
INLINE void end_options(Worker& worker, u32 number, const float* logits, const Candidate* candidates, u32 token) {
  const Launch& launch = worker.launch;
  const Output& output = worker.tables().output[number];
  const u32 options = uniform(output.options);
  token = uniform(options & SCORES_PROMPT ? output.next_token : token);
  if (token == TOKEN_NAN) return;
  if (!VERIFIES && options & HAS_PENALTIES && lane_id() == 0)
    count_token(launch.option_memory->penalties[output.slot], token);
  if (options & RETURNS_LOGPROBS && (RANKS == 1 || launch.rank == 0)) {
    Logprobs& to = launch.option_memory->logprobs[output.result / MAX_SEQUENCES * MAX_SEQUENCES + number];
    report_logprobs(to, logits, candidates, token, options >> TOP_SHIFT);
  }
}

// Returns the token of the step's output `number`, or TOKEN_NAN. All the workers call it, but only the first warp's
// result is valid.
INLINE u32 choose_token(Worker& worker, u32 number, const Output& output, const float* logits, const float* found) {
  const Candidate* candidates = reinterpret_cast<const Candidate*>(found);
  const Sampling& how = output.sampling;
  // After a missed deadline the logits may still be changing: the warps would not agree on the sampler's barriers, and
  // a token could be any number.
  const bool does_more = (how.temperature > 0.0f || output.options) && !worker.any_missed();
  if (!does_more && warp_id()) return 0;
  Best best;
#pragma unroll
  for (int i = 0; i < SEGMENTS; i += 32)
    if (i + lane_id() < SEGMENTS) {
      const float2 candidate = *reinterpret_cast<const float2*>(candidates + i + lane_id());
      best.offer(candidate.x, candidate.y);
    }
  best = best.of_warp();
  u32 token = best.key == NAN_KEY ? TOKEN_NAN : best.token;
  if (!uniform(does_more)) return token;
  if (uniform(how.temperature > 0.0f && !(output.options & CHOOSES_NOTHING) && isfinite(best.logit()))) {
    const float* adjusted = output.options & ADJUSTS_LOGITS ? adjusted_logits(worker.launch, number) : logits;
    Sampler sampler{
        worker.scratch<Sampler::Scratch>(), adjusted, candidates, best.logit(), how.temperature, Noise(output)};
    token = sampler.run(how.min_p, how.top_k, how.top_p);
  }
  if (__builtin_expect(uniform(output.options && warp_id() == 0), 0))
    end_options(worker, number, logits, candidates, token);
  return token;
}

// Each output chooses on an SM of its own. Shape gives workers. A NaN gives -1.
template <class Shape, class Logits, class Candidates, class Tokens>
INLINE void sample(Worker& worker, Logits logits, Candidates candidates, Tokens tokens) {
  worker.wait();
#pragma unroll 1
  for (int row = worker.task().first; row < live_outputs(); row += Shape::workers) {
    const u32 token = choose_token(worker, row, worker.tables().output[row], logits[row], candidates[row]);
    if (thread_id() == 0) tokens.store(row, 0, token == TOKEN_NAN ? -1.0f : token);
  }
  worker.publish();
}
