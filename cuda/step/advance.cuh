// The task that ends every step: it hands each chosen token to its sequence, to the next step and to the host.
#pragma once
#include "sample/sample.cuh"
#include "step/plan.cuh"

// A thread takes a chunk. All call token_of(output) after the wait, when every other task of the step has ended.
template <class TokenOf>
INLINE void advance(Worker& worker, TokenOf token_of) {
  const Launch& launch = worker.launch;
  const StepHead head = control.step;
  const bool has_chunk = thread_id() < head.chunks;
  const Chunk chunk = worker.tables().chunk[ROWS > 1 && has_chunk ? thread_id() : 0];
  Sequence& sequence = launch.sequences[ROWS == 1 ? control.first_row.slot : chunk.slot];
  u32 stop_tokens[STOP_TOKENS];
#pragma unroll
  for (int i = 0; i < STOP_TOKENS; i++) stop_tokens[i] = sequence.stop_token[i];
  worker.wait_for_event();
  const u32 planned_row = sequence.planned_row, planned_serial = sequence.planned_serial;
  const bool samples = has_chunk && chunk.outputs && !(chunk.options & CHOOSES_NOTHING);
  const u32 token = token_of(samples ? chunk.first_output : 0);
  if (samples) {
    bool stops = token == TOKEN_NAN;
#pragma unroll
    for (u32 stop_token : stop_tokens) stops |= token == stop_token;
    const u32 next_token = token == TOKEN_NAN ? 0 : token;
    sequence.token = next_token;
    if (stops && !sequence.has_ended) sequence.has_ended = true, sequence.ended_serial = head.serial;
    if (planned_serial != head.serial) launch.steps[(worker.step + 1) % 2].row[planned_row].token = next_token;
  }
  worker.publish();
  if (worker.failed) return;
  worker.await_signals();  // whose release would otherwise wait for this store to cross the bus
  if (has_chunk) report(launch, chunk.result, samples ? token : TOKEN_NONE);
  if (worker.tracing() && thread_id() == 0) launch.step_ends_ns[trace_slot(launch, worker.step)] = now_ns();
}

// After sample().
template <class Tokens>
INLINE void advance_sampled(Worker& worker, Tokens tokens) {
  advance(worker, [&](u32 output) INLINED { return tokens[output][0] < 0.0f ? TOKEN_NAN : u32(tokens[output][0]); });
}

// With a single output, sampling is fused in, which saves a hand-off.
template <class Logits, class Candidates>
INLINE void sample_and_advance(Worker& worker, Logits logits, Candidates candidates) {
  const Output output = worker.tables().output[0];
  advance(worker,
          [&](u32) INLINED { return live_outputs() ? choose_token(worker, 0, output, logits[0], candidates[0]) : 0; });
}
