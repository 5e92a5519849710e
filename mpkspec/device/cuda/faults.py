"""Reads what the SMs left behind when a deadline passed."""

import numpy as np

from mpkspec.device.commands import COUNTER_WRAP
from mpkspec.errors import RunError
from mpkspec.ir.program import Program
from mpkspec.ir.records import FAULT_DATA, FAULT_EVENT, FAULT_RING, FAULT_STEP, STEP_EVENT
from mpkspec.ir.spread import event_numbers, spread
from mpkspec.ir.values import Array, Value
from mpkspec.trace.format import Awaited, Hang, Wait
from mpkspec.trace.hang import explain_hang, finished_tasks

_AWAITED: dict[int, Awaited] = {
    FAULT_EVENT: "event",
    FAULT_STEP: "step",
    FAULT_RING: "tile",
    FAULT_DATA: "data",
}


def _first_stuck(program: Program, stuck: dict[int, Awaited]) -> dict[int, Awaited]:
    """A task that gives up polling still writes, so others may have gone on with what it left.

    This moves each SM back to its first task that gave up, or had an input from one that did.
    """
    tasks, events = program.tasks, program.events
    spoilt_events, first = np.zeros(len(events.count), bool), dict[int, int]()
    for task, (sm, event) in enumerate(zip(tasks.sm.tolist(), events.wait.tolist(), strict=True)):
        if sm in first or task in stuck or spoilt_events[event]:
            first.setdefault(sm, task)
            spoilt_events[events.signals(task)] = True
    return {task: stuck.get(task, "data") for task in first.values()}


def _left_unwritten(program: Program, memory: Array) -> Array:
    """For each task, whether a column that it should write, or put, is as the step found it."""
    tasks, unwritten = program.tasks, np.zeros(len(program.tasks), bool)
    for op, fused in enumerate(program.plan.ops):
        for access in fused.core.accesses:
            if access.mode == "write" and isinstance(access.target, Value):
                buffer = program.plan.buffers[access.target]
                rows = memory[:, buffer.offset_bytes :][:, : buffer.bytes]
                rows = rows.reshape(len(rows), buffer.ranks, buffer.stride, -1)
                missing = (rows == 0xFF).all(axis=3).any(axis=0 if buffer.ranks > 1 else 1)
                so_far = np.pad(missing.cumsum(axis=1), ((0, 0), (1, 0)))  # by the writer's rank
                (start, end), rank = tasks.regions(op, access), tasks.rank[tasks.of_op(op)]
                unwritten[tasks.of_op(op)] |= so_far[rank, end] > so_far[rank, start]
    return unwritten


def _of_all_ranks(program: Program, exits: Array, counters: Array) -> tuple[Array, Array]:
    """As the spread program numbers them. A shared event has had what its lowest counter has."""
    exits = exits.copy()
    exits["index"] += np.arange(len(exits), dtype=np.uint32)[:, None] * len(program.tasks)
    numbers = event_numbers(program)
    lowest = np.full(numbers.max() + 1, COUNTER_WRAP)
    np.minimum.at(lowest, numbers, counters)
    return exits.ravel(), lowest


class DeadlineError(RunError):
    def __init__(
        self, program: Program, exits: Array, counters: Array, copies: Array, deadline_ns: int
    ) -> None:
        """For each rank, `exits` has a record for each SM, `counters` each event's last count, and
        `copies` the bytes of both copies of any polled activations."""
        first = exits[0][exits[0]["ended_ns"] != 0]  # a trace goes by rank 0's clock
        waited_ns = (first["fault"] != 0) * deadline_ns
        stalls_ns = first["ended_ns"].astype(np.int64) - waited_ns
        self.stalled_ns, self.last_stalled_ns = int(stalls_ns.min()), int(stalls_ns.max())
        (exits, counters), program = _of_all_ranks(program, exits, counters), spread(program)
        tasks, events, failed = program.tasks, program.events, exits[exits["fault"] != 0]
        # The other SMs finished this step of the launch, and waited for the next.
        self.step = step = int(failed["step"].min())
        failed = failed[failed["step"] == step]
        stuck = {int(tasks.queue[exit["index"]]): _AWAITED[int(exit["fault"])] for exit in failed}
        counted, sms = program.counted, program.bucket.sms
        sender = tasks.sm[counted.signal_task]
        due = step * np.bincount(sender, minlength=sms)
        due += np.bincount(sender[finished_tasks(tasks, stuck)[counted.signal_task]], minlength=sms)
        silent, wrote = due % COUNTER_WRAP != exits["signals"], finished_tasks(tasks, stuck)
        if program.bucket.polls and {"data", "tile"} & set(stuck.values()):
            finished = finished_tasks(tasks, stuck := _first_stuck(program, stuck))
            wrote = finished & ~_left_unwritten(program, copies[:, step % 2])
            silent[tasks.sm[finished & ~wrote]] = True
        waits = []
        for task, awaited in stuck.items():
            event = STEP_EVENT if awaited == "step" else int(events.wait[task])
            if awaited == "tile" and event and not counted.count[event]:
                # Only the loader of an expert polls its route.
                awaited = "tile" if wrote[events.producers(event)].all() else "data"
            earlier = (step - 1 if event == STEP_EVENT else step) * int(events.count[event])
            seen = (int(counters[event]) - earlier) % COUNTER_WRAP
            seen = int(wrote[events.producers(event)].sum()) if not counted.count[event] else seen
            waits.append(Wait(task=task, awaited=awaited, event=event, seen=seen))
        self.hang = Hang(
            kind=program.bucket.name,
            deadline_ns=deadline_ns,
            waits=tuple(waits),
            silent_sms=tuple(np.flatnonzero(silent).tolist()),
        )
        super().__init__("\n".join(explain_hang(self.hang, tasks, events, program.describe)))
