// What follows a task's end: its signals, and its record in the trace.
#pragma once
#include "kernel/filler.cuh"
#include "kernel/ranks.cuh"

// For the task launch.tasks[index], whose descriptor and stamps are in that slot of `control`.
INLINE void record_task(const Launch& launch, u32 step, u32 index, u32 slot) {
  auto not_before = [](u32 stamp, u32 least) INLINED { return int(stamp - least) < 0 ? least : stamp; };
  const u32 began_ns = control.began_ns[slot], ready_ns = not_before(control.ready_ns[slot], began_ns);
  const TaskRecord record{began_ns, ready_ns, control.starved_ns[slot], not_before(control.ended_ns[slot], ready_ns)};
  launch.task_records[u64(trace_slot(launch, step)) * launch.task_count + index] = record;
}

// With many rows, a helper warp sends the signals, between the polls of its own waits. Their fence takes most of a
// microsecond, in which a worker could not prepare its next task.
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
