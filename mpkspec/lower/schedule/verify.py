"""Proves that a program cannot deadlock or race. It shares no reasoning with the passes before it.

Each task gets a vector clock: for every SM, how many of that SM's tasks are certain to have ended
before it starts. One sweep over the ops then tests each pair of conflicting regions against those.

A poll orders only the element that it finds, and only in a buffer that nothing else uses in the
step. So where tasks poll, every other access is held to a second set of clocks, of counters alone.

All ranks run the same program, so one stands for them all. A clock then has a second half, of what
is certain to have ended on every rank, and exchanged buffers are held to that.
"""

from dataclasses import dataclass

import numpy as np

from mpkspec.errors import RunError
from mpkspec.ir.cores.base import Access
from mpkspec.ir.program import Events, FusedOp, Program
from mpkspec.ir.records import STEP_EVENT
from mpkspec.ir.values import Array, Cache, Value


class VerifyError(RunError):
    """The compiler made a program that could hang, or give a wrong result."""


def _check_tables(program: Program) -> None:
    tasks, events = program.tasks, program.events
    if not np.array_equal(np.sort(tasks.queue), np.arange(len(tasks))):
        raise VerifyError("the queues do not hold each task exactly once")
    signals = np.bincount(events.signal_event, minlength=len(events.count))
    for event in np.flatnonzero(signals != events.count)[:1]:
        raise VerifyError(
            f"event {event} expects {events.count[event]} signals, but gets {signals[event]}"
        )
    for op, fused in enumerate(program.plan.ops):
        first, last = tasks.first[tasks.of_op(op)], tasks.last[tasks.of_op(op)]
        if not np.array_equal([0, *last], [*first, fused.core.units]) or (first >= last).any():
            raise VerifyError(f"the tasks of `{fused.name}` do not cover each unit exactly once")


def _clocks(program: Program, events: Events) -> Array:
    """Runs the queues in rounds, each SM taking its next task if that one's event has fired."""
    tasks = program.tasks
    starts, ends = tasks.queue_start[:-1], tasks.queue_start[1:]
    dtype = np.min_scalar_type(int((ends - starts).max()))
    width = len(starts) * min(2, program.plan.ranks)
    clocks = np.zeros((len(tasks), width), dtype)  # as each task ends, so counting itself
    of_sm = np.zeros((len(starts), width), dtype)
    of_event = np.zeros((len(events.count), width), dtype)
    missing = events.count.copy()
    missing[STEP_EVENT] = 0
    head = starts.copy()
    while len(busy := np.flatnonzero(head < ends)):
        waiting = tasks.queue[head[busy]]
        ready = missing[events.wait[waiting]] <= 0
        if not ready.any():
            stuck = "; ".join(program.describe(task) for task in np.sort(waiting)[:3])
            raise VerifyError(f"deadlock: every SM waits for a task queued behind a wait: {stuck}")
        sms, running = busy[ready], waiting[ready]
        head[sms] += 1
        of_sm[sms, sms] += 1
        clocks[running] = of_sm[sms] = np.maximum(of_sm[sms], of_event[events.wait[running]])
        signalled, counts = np.unique(events.signals_of(running), return_counts=True)
        missing[signalled] -= counts
        for event in signalled[missing[signalled] == 0]:
            of_event[event] = clocks[events.producers(event)].max(axis=0, initial=0)
            if events.is_shared[event]:
                of_event[event, -len(starts) :] = of_event[event, : len(starts)]
    return clocks


@dataclass(frozen=True)
class _Use:
    access: Access
    tasks: slice
    start: Array
    end: Array
    is_polled: bool


class _Sweep:
    def __init__(self, program: Program) -> None:
        self.program, self.clocks = program, _clocks(program, program.events)
        self.ordered = _clocks(program, program.counted) if program.kind.polls else self.clocks
        self.sm, self.turn = program.tasks.sm, program.tasks.turn
        self.tenants: dict[Value, list[_Use]] = {}  # in memory: the write, then the reads so far
        self.tenant_at: dict[int, Value] = {}  # by offset

    def require_order(self, earlier: _Use, later: _Use) -> None:
        clocks = self.clocks if later.is_polled else self.ordered
        is_exchanged = isinstance(target := later.access.target, Value) and target.ranks > 1
        sms = self.sm[earlier.tasks] + self.program.kind.sms * is_exchanged
        unordered = clocks[later.tasks][:, sms] <= self.turn[earlier.tasks]
        if earlier.tasks == later.tasks:
            unordered[:] = True
        if not unordered.any():
            return
        overlap = (later.start[:, None] < earlier.end) & (earlier.start < later.end[:, None])
        for b, a in np.argwhere(overlap & unordered)[:1]:
            second, first = (
                f"the {use.access.mode} of `{use.access.target.name}` by "
                + self.program.describe(use.tasks.start + task)
                for use, task in ((later, b), (earlier, a))
            )
            raise VerifyError(
                f"race: {second} may come before {first}{' on a peer' * is_exchanged}"
            )

    def require_cover(self, use: _Use) -> None:
        if use.access.joint:
            return  # its lanes cover the units, and share the jobs out as they run
        start, end = use.start[use.start < use.end], use.end[use.start < use.end]
        if not np.array_equal([0, *end], [*start, use.access.target.size]):
            raise VerifyError(
                f"`{use.access.target.name}` is not written exactly once in each column"
            )

    def read(self, value: Value, use: _Use) -> None:
        if value not in self.tenants:
            task = self.program.describe(use.tasks.start)
            raise VerifyError(f"{task} reads `{value.name}`, which is not in memory by then")
        self.require_order(self.tenants[value][0], use)
        self.tenants[value].append(use)

    def write(self, value: Value, use: _Use) -> None:
        self.require_cover(use)
        buffer = self.program.plan.buffers[value]
        if (old := self.tenant_at.get(buffer.offset_bytes)) is not None:
            if self.program.kind.polls:
                raise VerifyError(f"race: a poll for `{value.name}` may find `{old.name}`")
            for earlier in self.tenants.pop(old):
                self.require_order(earlier, use)
        self.tenants[value], self.tenant_at[buffer.offset_bytes] = [use], value

    def require_awaited(self, fused: FusedOp, value: Value) -> None:
        """The event alone must order the write first, as a loader is ahead of its SM's queue."""
        events, (write, *_, read) = self.program.events, self.tenants[value]
        for event in np.unique(events.wait[read.tasks]):
            clock = self.clocks[events.producers(event)].max(axis=0)
            if event == STEP_EVENT or (clock[self.sm[write.tasks]] <= self.turn[write.tasks]).any():
                raise VerifyError(
                    f"race: the loader of `{fused.name}` may read `{value.name}` early"
                )

    def check_loader(self, fused: FusedOp) -> None:
        """A loader reads a choice after one signal of its event, and before the task ends.

        The task's own read of it shows that the buffer lasts until then, and that the route
        does not wait for tiles which the loader has yet to send.
        """
        stream = fused.core.stream(self.program.kind.rows)
        if stream and stream.input:  # the loader waits for the task's own event
            self.require_awaited(fused, stream.input)
        if not stream or not stream.expert or stream.input:
            return
        route = stream.expert.value
        if Access("read", route) not in fused.core.accesses:
            raise VerifyError(f"only the loader of `{fused.name}` reads `{route.name}`")
        writers = self.tenants[route][0].tasks
        producers = self.program.events.producers(self.program.choice_events[route])
        if producers.tolist() != [writers.start] or writers.stop != writers.start + 1:
            raise VerifyError(f"race: the loader of `{fused.name}` may read `{route.name}` early")

    def check_step_edge(self) -> None:
        """The end of a step orders it before the next, for the workers and for the loaders."""
        tasks, last = self.program.tasks, len(self.program.tasks) - 1
        if self.program.events.producers(STEP_EVENT).tolist() != [last]:
            raise VerifyError("the last task, and no other, must signal the end of the step")
        if self.program.plan.ranks > 1 and not self.program.events.is_shared[STEP_EVENT]:
            raise VerifyError("race: the next step may begin on one rank during this on another")
        for task in np.flatnonzero(self.ordered[last][tasks.sm] <= self.turn)[:1]:
            raise VerifyError(f"race: the next step may begin during {self.program.describe(task)}")

    def run(self) -> None:
        tasks = self.program.tasks
        caches: dict[str, set[Cache]] = {"history": set(), "append": set()}
        for op, fused in enumerate(self.program.plan.ops):
            polls = self.program.kind.polls and fused.core.polls
            for access in fused.core.accesses:
                is_polled = polls and access.mode == "read"
                use = _Use(access, tasks.of_op(op), *tasks.regions(op, access), is_polled)
                if isinstance(access.target, Value):
                    (self.read if access.mode == "read" else self.write)(access.target, use)
                    continue
                if access.mode == "append":
                    self.require_cover(use)
                    if access.target in caches["append"]:
                        raise VerifyError(f"two ops append to `{access.target.name}`")
                caches[access.mode].add(access.target)
            self.check_loader(fused)
        for cache in caches["history"] - caches["append"]:
            raise VerifyError(f"the loader reads `{cache.name}`, which no step appends to")
        self.check_step_edge()


def _check_buffers(program: Program) -> None:
    """Buffers are identical or apart, so regions of two values compare column by column."""
    end = 0
    for buffer in sorted(set(program.plan.buffers.values()), key=lambda b: b.offset_bytes):
        if buffer.offset_bytes < end:
            raise VerifyError(f"two different buffers overlap at byte {buffer.offset_bytes}")
        end = buffer.offset_bytes + buffer.row_bytes
    buffers = program.plan.buffers.items()
    narrow = any(own.stride < value.size or own.ranks != value.ranks for value, own in buffers)
    if narrow or end > program.plan.row_bytes:
        raise VerifyError("a value does not fit its buffer")


def verify(program: Program) -> Program:
    _check_tables(program)
    _check_buffers(program)
    _Sweep(program).run()
    return program
