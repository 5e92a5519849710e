// Applies a sequence's bias, penalties and mask to a segment of its logits. mpkspec/ir/penalties.py is the twin.
#pragma once
#include "sample/segment.cuh"

constexpr u32 ADJUSTS_LOGITS = HAS_PENALTIES | HAS_MASK;

// The sampler reads these in place of the model's logits, which log-probabilities still need.
INLINE float* adjusted_logits(const Launch& launch, u32 output) {
  return launch.option_memory->adjusted + u64(output) * round_up(VOCABULARY, 4);
}

// In a round, how often a token occurs in the chunk's drafts up to this row. The table counts only accepted tokens.
INLINE u32 count_in_drafts(const Worker& worker, u32 row, u32 token) {
  u32 count = 0;
#pragma unroll 1
  for (; row && worker.row(row - 1).slot == worker.row(row).slot; row--) count += worker.row(row).token == token;
  return count;
}

// __fmul_rn keeps the multiplies out of fmas, so that each logit is rounded as NumPy rounds it.
INLINE void penalise(const Worker& worker, const Segment& span, SegmentValues& logits, const Penalties& table) {
  const float presence = table.presence, frequency = table.frequency;
  const float repetition = table.repetition, inverse_repetition = table.inverse_repetition;
  Packet<u32, 4> words = {};
#pragma unroll
  for (int i = 0; i < Segment::N; i++) {
    if (i % 4 == 0 && span.holds(i))
      words = *reinterpret_cast<const Packet<u32, 4>*>(table.word + span.first + span.offset(i));
    u32 word = words.at[i % 4];
    if constexpr (VERIFIES) word += count_in_drafts(worker, span.row, span.first + span.offset(i));
    const u32 count = word % IN_PROMPT;
    float logit = logits.at[i] + table.bias[word >> BIAS_SHIFT];
    if (word % (1u << BIAS_SHIFT)) logit = __fmul_rn(logit, logit > 0.0f ? inverse_repetition : repetition);
    if (count) logit -= __fmul_rn(count, frequency) + presence;
    logits.at[i] = logit;
  }
}

INLINE void count_token(Penalties& table, u32 token) { table.word[token]++; }

// The host writes the mask once it has the previous token, which is nearly always long before this. If the host has
// stalled, the step is abandoned. This deadline is half of all the others, so that it expires first: the host can then
// tell a late mask from a hang, and run the step again.
INLINE u32 await_mask(Worker& worker, const Mask& mask) {
  u32 state = MASK_AWAITED;
  if (lane_id() == 0 && !worker.missed) {
    auto has_come = [&] { return (state = acquire_at_system_scope(&mask.state)) != MASK_AWAITED; };
    if (!poll(worker.launch.deadline_ns / 2, has_come)) worker.missed = FAULT_MASK;
  }
  __syncwarp();  // shares the acquire
  return uniform(state);
}

// A NaN is not masked, so that it gets reported.
INLINE void apply_mask(Worker& worker, const Segment& span, SegmentValues& logits, u32 result) {
  static_assert(SEGMENT == 32 * 32, "a lane loads one word");
  const u32 command = result / (COMMAND_STEPS * MAX_SEQUENCES), order = result % MAX_SEQUENCES;
  const Mask& mask = worker.launch.option_memory->masks[command * MAX_SEQUENCES + order];
  if (await_mask(worker, mask) != MASK_WRITTEN) return;
  const u32 own_word = load_at_system_scope(mask.word + span.first / 32 + lane_id());
#pragma unroll
  for (int first = 0; first < Segment::N; first += 4) {
    const u32 bits = __shfl_sync(ALL_LANES, own_word, span.offset(first) / 32) >> span.offset(first) % 32;
#pragma unroll
    for (int i = first; i < first + 4; i++)
      if (!(bits >> (i - first) & 1) && logits.at[i] == logits.at[i]) logits.at[i] = minus_infinity();
  }
}

// A whole warp calls it, for the output that is the span's row.
INLINE void adjust(Worker& worker, const Output& output, u32 options, const Segment& span, SegmentValues& logits) {
  if (options & HAS_PENALTIES) penalise(worker, span, logits, worker.launch.option_memory->penalties[output.slot]);
  if (options & HAS_MASK) apply_mask(worker, span, logits, output.result);
  float* to = adjusted_logits(worker.launch, span.row) + span.first;
#pragma unroll
  for (int i = 0; i < Segment::N; i += 4) {
    const Packet<float, 4> packet{logits.at[i], logits.at[i + 1], logits.at[i + 2], logits.at[i + 3]};
    if (span.holds(i)) store_packet(to + span.offset(i), packet);
  }
}
