// All that passes between the ranks of a tensor-parallel model: puts, signals, and the count of commands.
//
// Every rank has the same memory layout, so an offset names the same thing in each. A rank stores to its peers, but
// loads only from its own memory. The code is the same whether peers are other GPUs, or other blocks of this launch.
#pragma once
#include "kernel/buffers.cuh"
#include "kernel/ring.cuh"

// The kernel's argument: a record for each rank that the launch runs, each with `sms` blocks in turn.
struct Launches {
  Launch of[RANKS];
};

// A value that each rank puts into the memory of all: [rows, RANKS, STRIDE] floats.
template <int STRIDE>
struct Exchanged {
  using Part = Rows<float, RANKS * STRIDE>;
  const Launch& launch;
  u64 offset_bytes;

  // What this rank has received from one.
  INLINE Part from(u32 rank) const {
    return {reinterpret_cast<float*>(launch.activations + offset_bytes) + rank * STRIDE};
  }
  // Where this rank's own part goes.
  INLINE Part to(u32 rank) const {
    return {reinterpret_cast<float*>(launch.rank_activations[rank] + offset_bytes) + launch.rank * STRIDE};
  }
};

// The fence and each add make a release at system scope. The caller has passed a barrier with the SM's other workers,
// so it covers their puts too, and whatever the SM had acquired before.
INLINE void signal_every_rank(const Launch& launch, u32 event) {
  asm volatile("fence.acq_rel.sys;" ::: "memory");
#pragma unroll
  for (int rank = 0; rank < RANKS; rank++)
    asm volatile("red.relaxed.sys.global.add.u32 [%0], 1;" ::"l"(launch.rank_events[rank] + event * EVENT_WORDS)
                 : "memory");
}

INLINE void signal(const Launch& launch, u32 event) {
  if (RANKS > 1 && event & SHARED_EVENT) signal_every_rank(launch, event ^ SHARED_EVENT);
  else release_increment(launch.events + event * EVENT_WORDS);
}

// For a thread that sends all of a task's signals. The first one's fence does for the rest.
INLINE void signal_in_turn(const Launch& launch, u32 event, bool is_first) {
  if (RANKS > 1 && event & SHARED_EVENT) return signal_every_rank(launch, event ^ SHARED_EVENT);
  if (is_first) asm volatile("fence.acq_rel.gpu;" ::: "memory");
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(launch.events + event * EVENT_WORDS) : "memory");
}

// Ranks may see a command at different times, but must take it up in the same step. So the first rank alone looks at
// the host's count, and tells the others, in two words beside the step's counter.
constexpr u32 AGREED_COUNT_WORD = STEP_EVENT * EVENT_WORDS + 1, AGREED_STEP_WORD = AGREED_COUNT_WORD + 1;

// One thread of each rank calls it, once a step. Returns false if the deadline passes first.
INLINE bool agree_on_commands(const Launch& launch, u32 step, u32& commands_written) {
  if (RANKS > 1 && launch.rank != 0) {
    if (!poll(launch.deadline_ns,
              [&] { return acquire_at_system_scope(launch.events + AGREED_STEP_WORD) == step + 1; }))
      return false;
    commands_written = load_at_system_scope(launch.events + AGREED_COUNT_WORD);
    return true;
  }
  commands_written = acquire_at_system_scope(launch.commands_written);
#pragma unroll 1
  for (int rank = 1; rank < RANKS; rank++) {
    store_at_system_scope(launch.rank_events[rank] + AGREED_COUNT_WORD, commands_written);
    release_at_system_scope(launch.rank_events[rank] + AGREED_STEP_WORD, step + 1);
  }
  return true;
}
