// The two tasks that end a round, in place of plan() and advance(). mpkspec/device/numpy/rounds.py is the twin.
//
// Every row has been sampled with the noise that plain decoding would use at its position. So a row's token is the one
// that plain decoding gives, provided that each draft up to that row equals the token sampled before it. The sequence
// continues from the last such row, and later steps overwrite the KV of the rejected ones. Only then can the next step
// be planned.
#pragma once
#include "draft/history.cuh"
#include "sample/sample.cuh"
#include "step/plan.cuh"

static_assert(ROWS <= WORKERS && CHUNKS == ROWS);

// A worker takes a row. The columns of `verdicts` are as in mpkspec/ir/drafting.py.
template <class Tokens, class Verdicts>
INLINE void accept(Worker& worker, Tokens tokens, Verdicts verdicts) {
  struct Scratch {
    bool goes_on[ROWS];  // the next row's draft is accepted, if this row is
  };
  Scratch& scratch = worker.scratch<Scratch>();
  const Launch& launch = worker.launch;
  const bool has_row = thread_id() < live_rows();
  const u32 own = has_row ? thread_id() : 0;
  const Output& output = worker.tables().output[own];
  const u32 slot = output.slot, position = output.position, options = output.options;
  Sequence& sequence = launch.sequences[slot];
  const u32 first_row = sequence.planned_row, index = own - first_row;
  const bool is_last = own + 1 == live_rows() || worker.row(own + 1).slot != slot;
  u32 stop_tokens[STOP_TOKENS];
#pragma unroll
  for (int i = 0; i < STOP_TOKENS; i++) stop_tokens[i] = sequence.stop_token[i];
  worker.wait_for_event();

  const float chosen = tokens[own][0];
  const u32 token = chosen < 0.0f ? 0 : u32(chosen);
  bool stops = chosen < 0.0f;
#pragma unroll
  for (u32 stop_token : stop_tokens) stops |= token == stop_token;
  const u32 forced = launch.forced_tokens;
  const bool goes_on = !stops && !is_last && (forced ? index + 1 < forced : token == worker.row(own + 1).token);
  if (has_row) scratch.goes_on[own] = goes_on;
  if (!worker.any_missed() && has_row) {  // after a missed deadline, a token could be any number
    bool is_accepted = true;
#pragma unroll 1
    for (u32 row = first_row; row < own; row++) is_accepted &= scratch.goes_on[row];
    verdicts.store(own, VERDICT_TOKEN, is_accepted ? chosen : float(REJECTED));
    if (is_accepted && launch.histories) History(launch, slot)[position] = token;
    if (is_accepted && options & HAS_PENALTIES) atomicAdd(launch.option_memory->penalties[slot].word + token, 1u);
    if (is_accepted && !goes_on) {
      verdicts.store(first_row, VERDICT_KEPT, float(index + 1));
      sequence.token = token, sequence.position = position;
      if (stops) sequence.has_ended = true, sequence.ended_serial = control.step.serial;
    }
  }
  worker.publish();
}

// Plans the next step, and then gives the host a result for each order and one for each row.
template <class Verdicts>
INLINE void end_round(Worker& worker, Verdicts verdicts) {
  const Launch& launch = worker.launch;
  const bool has_row = thread_id() < live_rows(), has_chunk = thread_id() < control.step.chunks;
  const u32 of_order = worker.tables().chunk[has_chunk ? thread_id() : 0].result;
  const u32 of_row = (of_order / MAX_SEQUENCES + 1) * MAX_SEQUENCES + thread_id();
  plan_next_step(worker);
  const float verdict = verdicts[has_row ? thread_id() : 0][VERDICT_TOKEN];
  worker.publish();
  if (worker.failed) return;
  worker.await_signals();  // whose release would otherwise wait for these stores to cross the bus
  if (has_row)
    report(launch, of_row, verdict == float(REJECTED) ? TOKEN_NONE : verdict < 0.0f ? TOKEN_NAN : u32(verdict));
  if (has_chunk) report(launch, of_order, TOKEN_NONE);
  if (worker.tracing() && thread_id() == 0) launch.step_ends_ns[trace_slot(launch, worker.step)] = now_ns();
}
