// All that passes between the ranks of a tensor-parallel model: puts, signals, and the wish to stop.
//
// Every rank lays its memory out alike, so an offset names the same thing in each. A rank only ever stores to a peer, and
// only ever loads from itself. The code is the same whether peers are other GPUs, or other blocks of this launch.
#pragma once
#include "kernel/buffers.cuh"

// The kernel's argument: a record for each rank that the launch runs, each with `sms` blocks in turn.
struct Launches {
  Launch of[RANKS];
};

// A value that each rank puts into the memory of all: [ROWS, RANKS, STRIDE] floats.
template <int STRIDE>
struct Exchanged {
  using Part = Rows<float, RANKS * STRIDE>;
  const Launch& launch;
  u64 offset_bytes;

  // What this rank has received from one.
  INLINE Part from(u32 rank) const { return {reinterpret_cast<float*>(launch.activations + offset_bytes) + rank * STRIDE}; }
  // Where this rank's own part goes.
  INLINE Part to(u32 rank) const { return {reinterpret_cast<float*>(launch.rank_activations[rank] + offset_bytes) + launch.rank * STRIDE}; }
};

// The fence and each add make a release at system scope. It covers the puts of all the SM's workers, as the caller has
// met them at a barrier, and whatever the SM had acquired before.
INLINE void signal_every_rank(const Launch& launch, u32 event) {
  asm volatile("fence.acq_rel.sys;" ::: "memory");
#pragma unroll
  for (int rank = 0; rank < RANKS; rank++)
    asm volatile("red.relaxed.sys.global.add.u32 [%0], 1;" ::"l"(launch.rank_events[rank] + event * EVENT_WORDS) : "memory");
}

INLINE void signal(const Launch& launch, u32 event) {
  if (RANKS > 1 && event & SHARED_EVENT) signal_every_rank(launch, event ^ SHARED_EVENT);
  else release_increment(launch.events + event * EVENT_WORDS);
}

// Ranks may see the host's flag in different steps, but must stop after the same one. So one that sees it tells all, in
// a word beside the step's counter, which its own signal then releases.
constexpr u32 LAST_STEP_WORD = STEP_EVENT * EVENT_WORDS + 1;

// For a step's last task: whether it is to end the sequence itself.
INLINE u32 heeds_cancel(const Launch& launch, u32 step) {
  const u32 cancelled = load_at_system_scope(launch.cancel);
  if (RANKS > 1 && cancelled)
#pragma unroll 1
    for (int rank = 0; rank < RANKS; rank++) store_at_system_scope(launch.rank_events[rank] + LAST_STEP_WORD, step + 1);
  return RANKS == 1 ? cancelled : 0;
}

// Once every rank has ended the step before.
INLINE bool is_cancelled(const Launch& launch, u32 step) {
  return RANKS > 1 && step && load_at_system_scope(launch.events + LAST_STEP_WORD) == step;
}
