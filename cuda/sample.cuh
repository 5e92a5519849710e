// Sampling, and the task that ends a step.
#pragma once
#include "draw.cuh"

// Writes (logit, token) of the best in each segment of the vocabulary. Shape gives columns and segment.
template <class Shape, class Logits, class Candidates>
INLINE void shortlist(Worker& worker, Logits logits, Candidates candidates) {
  using Segment = Span<32, 4, Shape::segment / 128>;
  const Launch& launch = worker.launch;
  worker.wait();
#pragma unroll 1
  for (int job = worker.task().first * ROWS + warp_id(); job < worker.task().last * ROWS; job += WARPS) {
    const int row = job % ROWS, unit = job / ROWS, first = unit * Shape::segment;
    const Segment span{row, first, min(Shape::segment, Shape::columns - first)};
    const auto values = span.read(logits);
    Best best;
#pragma unroll
    for (int i = 0; i < Segment::N; i++)
      if (span.holds(i)) best.offer(values.at[i], first + span.offset(i));
    best = best.of_warp();
    if (lane_id() == 0) reinterpret_cast<float2*>(candidates[row])[unit] = {best.logit(), float(best.token)};
    if (launch.logits && row < worker.live_rows())
      span.write(Rows<float, Shape::columns>{launch.logits + u64(worker.step) * ROWS * Shape::columns}, values);
  }
  worker.publish();
}

// Moves the sequence on: to more of the prompt, or to the token that the last row chose. Every other
// task of the step has ended by the time this one runs. Shape is that of Draw.
template <class Shape, class Logits, class Candidates>
INLINE void advance(Worker& worker, Logits logits, Candidates candidates) {
  constexpr int SEGMENTS = Draw<Shape>::SEGMENTS;
  const Launch& launch = worker.launch;
  const int lane = lane_id();
  const u32 rows = worker.live_rows(), position = control.sequence.position + rows;
  const bool samples = position >= launch.prompt_length;
  const bool works = warp_id() == 0;
  u32 cancelled = 0, token = 0, reported = 0;
  if (works) {
    cancelled = load_from_host(launch.cancel);  // slow, so started before the wait
    if (lane < MAX_ROWS && position + lane < launch.prompt_length) token = launch.prompt[position + lane];
  }
  worker.wait();
  // After a missed deadline the logits may still be changing, and the warps would not agree on a draw's barriers.
  const bool draws = samples && launch.temperature > 0.0f && !barrier_any<1, WORKERS>(worker.missed);
  Best best;
  if (samples && (works || draws)) {
#pragma unroll
    for (int i = 0; i < SEGMENTS; i += 32)
      if (i + lane < SEGMENTS) {
        const float2 candidate = reinterpret_cast<const float2*>(candidates[rows - 1])[i + lane];
        best.offer(candidate.x, candidate.y);
      }
    best = best.of_warp();
  }
  if (uniform(draws && isfinite(best.logit())))
    best.token = draw<Shape>(worker, logits[rows - 1], candidates[rows - 1], best.logit(), position);
  if (works) {
    u32 pending = launch.prompt_length - position;
    if (samples) {
      bool ends = best.rank == NAN_RANK || position + 1 >= launch.max_length;
      for (u32 i = 0; i < launch.stop_count; i++) ends |= launch.stop_tokens[i] == best.token;
      pending = !ends, token = best.token;
      reported = best.rank == NAN_RANK ? TOKEN_NAN : token;
    }
    if (lane < MAX_ROWS) launch.sequence->token[lane] = token;
    if (lane == 0) launch.sequence->position = position, launch.sequence->pending = cancelled ? 0 : pending;
  }
  worker.publish();
  // After the release, which would otherwise wait for this store to cross the bus.
  if (thread_id() || worker.failed) return;
  if (samples) store_to_host(launch.new_tokens + (position - launch.prompt_length), reported);
  if (worker.tracing()) launch.step_records[worker.trace_slot()] = {now_ns(), position - rows, rows};
}
