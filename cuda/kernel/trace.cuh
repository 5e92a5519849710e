// Where a step lies in the trace, and the record of a task that has ended.
#pragma once
#include "kernel/control.cuh"

INLINE u32 trace_slot(const Launch& launch, u32 step) { return (launch.steps_before + step) % launch.traced_steps; }

// For the task launch.tasks[index], whose descriptor and stamps are in that slot of `control`.
INLINE void record_task(const Launch& launch, u32 step, u32 index, u32 slot) {
  auto not_before = [](u32 stamp, u32 least) INLINED { return int(stamp - least) < 0 ? least : stamp; };
  const u32 began_ns = control.began_ns[slot], ready_ns = not_before(control.ready_ns[slot], began_ns);
  const TaskRecord record{began_ns, ready_ns, control.starved_ns[slot], not_before(control.ended_ns[slot], ready_ns)};
  launch.task_records[u64(trace_slot(launch, step)) * launch.task_count + index] = record;
}
