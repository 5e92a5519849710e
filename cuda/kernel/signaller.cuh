// With many rows, a helper warp sends each task's signals and writes its record, between the polls of its own waits.
// Their fence takes most of a microsecond, in which a worker could not prepare its next task.
#pragma once
#include "kernel/filler.cuh"
#include "kernel/ranks.cuh"
#include "kernel/trace.cuh"

struct Signaller : Waiter {
  static constexpr u32 NAP_NS = 100;
  u32 index;
  u32 step = 0, slot = 0, parity = 0, signals = 0;

  INLINE void send() {
    if (Transport::leads()) {
      const Task& task = control.task[slot];
      const u32 count = task.signal_count;
#pragma unroll 1
      for (u32 i = 0; i < count; i++) signal_in_turn(launch, task.signal[i], i == 0);
      if (launch.traced_steps) record_task(launch, step, index, slot);
      release_shared(&control.is_signalling, 0);
      signals += count;
    }
    slot = next_task_slot(slot), parity ^= 1;
    if (++index == control.queue[1]) index = control.queue[0], step++;
  }

  // Naps between polls, but wakes as soon as a task ends.
  template <class Done>
  INLINE void wait_until(Done done) {
    for (bool naps = false;; naps = true) {
      Mbarrier& ended = control.task_ended;
      if (Transport::all(naps ? ended.try_wait(parity, NAP_NS) : ended.test(parity))) send();
      if (Transport::all(done()) || told_to_stop()) return;
    }
  }

  INLINE void await(Mbarrier& barrier, u32 parity) {
    wait_until([&]() INLINED { return barrier.test(parity); });
  }

  INLINE void finish() const {
    if (Transport::leads()) launch.exits[blockIdx.x % launch.sms].signals = signals;
  }
};
