// Sampling in two stages: many SMs search a segment of the vocabulary each, and then one chooses for each output.
#pragma once
#include "sample/gumbel.cuh"

template <class Segment>
INLINE void sample_in_segment(const Segment& span, const Values<Segment::N>& logits, const Output& output,
                              Candidate& found) {
  const Noise noise(output);
  const float slope = slope_of(output.sampling.temperature);
  float mass = 0.0f, least = -minus_infinity();
  u32 winner = ~0u;
#pragma unroll
  for (int i = 0; i < Segment::N; i++) {
    const float chance = span.holds(i) ? fast_exp2((logits.at[i] - found.logit) * slope) : 0.0f;
    const float score = __fdividef(noise.of(span.first + span.offset(i)), chance);
    mass += chance;
    if (score < least) least = score, winner = span.first + span.offset(i);
  }
  const u32 least_bits = __reduce_min_sync(ALL_LANES, __float_as_uint(least));
  found.mass = warp_sum(mass), found.winner_score = __uint_as_float(least_bits);
  found.winner = __reduce_min_sync(ALL_LANES, __float_as_uint(least) == least_bits ? winner : ~0u);
}

// A warp takes a segment of one output. Shape gives columns, segment, and workers as for rowwise().
template <class Shape, class Logits, class Candidates>
INLINE void shortlist(Worker& worker, Logits logits, Candidates candidates) {
  using Segment = Span<32, 4, Shape::segment / 128>;
  constexpr int SEGMENTS = ceil_div(Shape::columns, Shape::segment), WORKER_COUNT = larger(Shape::workers, 1);
  const int last = ROWS == 1 && live_outputs() ? worker.task().last : live_outputs() * SEGMENTS;
  Output output = worker.tables().output[0];  // with one row, asked for before the wait
  worker.wait_for_event();
#pragma unroll 1
  for (int item = worker.task().first + warp_id() * WORKER_COUNT; item < last; item += WARPS * WORKER_COUNT) {
    const int row = ROWS == 1 ? 0 : item / SEGMENTS, segment = item - row * SEGMENTS, first = segment * Shape::segment;
    if (ROWS > 1) output = worker.tables().output[row];
    const Segment span{row, first, min(Shape::segment, Shape::columns - first)};
    const auto values = span.read(logits);
    Best best;
#pragma unroll
    for (int i = 0; i < Segment::N; i++)
      if (span.holds(i)) best.offer(values.at[i], first + span.offset(i));
    best = best.of_warp();
    Candidate found{best.logit(), float(best.token)};
    if (uniform(output.sampling.temperature > 0.0f && !output.sampling.top_k))
      sample_in_segment(span, values, output, found);
    if (lane_id() == 0) reinterpret_cast<Candidate*>(candidates[row])[segment] = found;
    if (output.logits_row != NOTHING)
      Segment{0, first, span.count}.write(
          Rows<float, Shape::columns>{worker.launch.logits + u64(output.logits_row) * Shape::columns}, values);
  }
  worker.publish();
}

// An output's token, or TOKEN_NAN, in the first warp at least. All the workers call it. Shape is that of Sampler.
template <class Shape>
INLINE u32 choose_token(Worker& worker, const Output& output, const float* logits, const float* found) {
  using S = Sampler<Shape>;
  const Candidate* candidates = reinterpret_cast<const Candidate*>(found);
  const Sampling& how = output.sampling;
  // After a missed deadline the logits may still be changing, and the warps would not agree on the sampler's barriers.
  const bool samples = how.temperature > 0.0f && !barrier_any<1, WORKERS>(worker.missed);
  if (!samples && warp_id()) return 0;
  Best best;
#pragma unroll
  for (int i = 0; i < S::SEGMENTS; i += 32)
    if (i + lane_id() < S::SEGMENTS) {
      const float2 candidate = *reinterpret_cast<const float2*>(candidates + i + lane_id());
      best.offer(candidate.x, candidate.y);
    }
  best = best.of_warp();
  if (uniform(samples && isfinite(best.logit())))
    return S{worker.scratch<typename S::Scratch>(), logits, candidates, best.logit(), how.temperature, Noise(output)}
        .run(how.top_k, how.top_p);
  return best.rank == NAN_RANK ? TOKEN_NAN : best.token;
}

// Each output chooses on an SM of its own. Shape is that of Sampler, with workers. A NaN gives -1.
template <class Shape, class Logits, class Candidates, class Tokens>
INLINE void sample(Worker& worker, Logits logits, Candidates candidates, Tokens tokens) {
  worker.wait();
#pragma unroll 1
  for (int row = worker.task().first; row < live_outputs(); row += Shape::workers) {
    const u32 token = choose_token<Shape>(worker, worker.tables().output[row], logits[row], candidates[row]);
    if (thread_id() == 0) tokens.store(row, 0, token == TOKEN_NAN ? -1.0f : token);
  }
  worker.publish();
}
