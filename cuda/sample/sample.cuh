// Sampling, and the task that ends a step.
#pragma once
#include "sample/gumbel.cuh"

// Writes (logit, token) of the best in each segment of the vocabulary. Shape gives columns and segment.
template <class Shape, class Logits, class Candidates>
INLINE void shortlist(Worker& worker, Logits logits, Candidates candidates) {
  using Segment = Span<32, 4, Shape::segment / 128>;
  const Launch& launch = worker.launch;
  worker.wait_for_event();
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
    if (launch.logits && row < live_rows())
      span.write(Rows<float, Shape::columns>{launch.logits + u64(worker.step) * ROWS * Shape::columns}, values);
  }
  worker.publish();
}

// A row's next token, or TOKEN_NAN, in the first warp at least. All the workers call it. Shape is that of Draw.
template <class Shape>
INLINE u32 next_token(Worker& worker, const float* logits, const float* candidates, u64 seed, u32 position) {
  constexpr int SEGMENTS = Draw<Shape>::SEGMENTS;
  // After a missed deadline the logits may still be changing, and the warps would not agree on a draw's barriers.
  const bool draws = worker.launch.temperature > 0.0f && !barrier_any<1, WORKERS>(worker.missed);
  if (!draws && warp_id()) return 0;
  Best best;
#pragma unroll
  for (int i = 0; i < SEGMENTS; i += 32)
    if (i + lane_id() < SEGMENTS) {
      const float2 candidate = reinterpret_cast<const float2*>(candidates)[i + lane_id()];
      best.offer(candidate.x, candidate.y);
    }
  best = best.of_warp();
  if (uniform(draws && isfinite(best.logit()))) return draw<Shape>(worker, logits, candidates, best.logit(), seed, position);
  return best.rank == NAN_RANK ? TOKEN_NAN : best.token;
}

INLINE bool stops_at(const Launch& launch, u32 token) {
  bool stops = token == TOKEN_NAN;
  for (u32 i = 0; i < launch.stop_count; i++) stops |= launch.stop_tokens[i] == token;
  return stops;
}

// Every rank has chosen the same token, and the first tells the host.
INLINE void report_token(Worker& worker, u32 place, u32 token) {
  if (!worker.failed && (RANKS == 1 || worker.launch.rank == 0)) store_at_system_scope(worker.launch.new_tokens + place, token);
}

INLINE void record_step(Worker& worker, u32 position, u32 rows) {
  if (worker.tracing() && thread_id() == 0 && !worker.failed)
    worker.launch.step_records[worker.trace_slot()] = {now_ns(), position, rows};
}

// Moves the sequence on: to more of the prompt, or to the token that the last row chose. Every other
// task of the step has ended by the time this one runs.
template <class Shape, class Logits, class Candidates>
INLINE void advance(Worker& worker, Logits logits, Candidates candidates) {
  const Launch& launch = worker.launch;
  const int lane = lane_id();
  const u32 rows = live_rows(), position = control.sequence.position + rows;
  const bool samples = position >= launch.prompt_length;
  const bool works = warp_id() == 0;
  u32 cancelled = 0, token = 0, pending = launch.prompt_length - position;
  if (works) {
    cancelled = heeds_cancel(launch, worker.step);  // slow, so started before the wait
    if (lane < MAX_ROWS && position + lane < launch.prompt_length) token = launch.prompt[position + lane];
  }
  worker.wait_for_event();
  if (samples) token = next_token<Shape>(worker, logits[rows - 1], candidates[rows - 1], launch.seed, position);
  if (works) {
    if (samples) pending = !stops_at(launch, token) && position + 1 < launch.max_length;
    if (lane < MAX_ROWS) launch.sequence->token[lane] = token;
    if (lane == 0) launch.sequence->position = position, launch.sequence->pending = cancelled ? 0 : pending;
  }
  worker.publish();
  // After the release, which would otherwise wait for this store to cross the bus.
  if (samples && thread_id() == 0) report_token(worker, position - launch.prompt_length, token);
  record_step(worker, position - rows, rows);
}

// Ends a wide step, which gives no logits.
INLINE void pass_over(Worker& worker) {
  const Sequence& own = control.sequence;
  const u32 rows = live_rows(), position = own.position;
  worker.wait();
  if (thread_id() == 0) {
    worker.launch.sequence->position = position + rows;
    worker.launch.sequence->pending = heeds_cancel(worker.launch, worker.step) ? 0 : own.pending - rows;
  }
  worker.publish();
  record_step(worker, position, rows);
}

// Each row of a batch chooses on an SM of its own. Shape is that of Draw, with lanes. A NaN gives -1.
template <class Shape, class Logits, class Candidates, class Tokens>
INLINE void choose(Worker& worker, Logits logits, Candidates candidates, Tokens tokens) {
  worker.wait();
  worker.each_job(Shape::lanes, live_rows(), [&](int row) INLINED {
    const u32 token = next_token<Shape>(worker, logits[row], candidates[row], control.sequence.seeds[row], position_of(row) + 1);
    if (thread_id() == 0) tokens.store(row, 0, token == TOKEN_NAN ? -1.0f : token);
  });
  worker.publish();
}

// Moves a batch on, a lane for each row. When a sequence ends the launch does, so that the host can refill the row.
template <class Tokens>
INLINE void advance_batch(Worker& worker, Tokens tokens) {
  const Launch& launch = worker.launch;
  const u32 row = thread_id(), rows = live_rows(), cached = control.sequence.position;
  u32 token = 0;
  bool ends = row == 0 && heeds_cancel(launch, worker.step);
  worker.wait();
  if (row < rows) {
    token = tokens[row][0] < 0.0f ? TOKEN_NAN : u32(tokens[row][0]);
    ends |= stops_at(launch, token) || position_of(row) + 2 >= control.sequence.max_lengths[row];
    launch.sequence->token[row] = token, launch.sequence->positions[row] = position_of(row) + 1;
  }
#pragma unroll 1
  for (u32 op = thread_id(); op < launch.op_count; op += WORKERS) launch.claims[op * EVENT_WORDS] = 0;
  ends = __any_sync(ALL_LANES, ends);
  if (row == 0) launch.sequence->position = cached + rows, launch.sequence->pending = ends ? 0 : rows;
  worker.publish();
  if (row < rows) report_token(worker, worker.step * ROWS + row, token);
  record_step(worker, cached, rows);
}
