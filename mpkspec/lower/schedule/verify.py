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
from mpkspec.ir.state import CachedValues, State
from mpkspec.ir.values import Array, Value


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
        # Workers may wait for each other, so no two may be in one queue.
        if fused.core.workers and len(set(tasks.sm[tasks.of_op(op)])) != fused.core.workers:
            raise VerifyError(f"the workers of `{fused.name}` do not each have an SM")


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
        self.ordered = _clocks(program, program.counted) if program.bucket.polls else self.clocks
        self.sm, self.turn = program.tasks.sm, program.tasks.turn
        self.tenants: dict[
            Value | State, list[_Use]
        ] = {}  # in memory: the write, then the reads so far
        self.tenant_at: dict[int, Value] = {}  # by offset
        self.summing: list[tuple[FusedOp, slice]] = []  # the latest ops that use partial sums

    def require_order(self, earlier: _Use, later: _Use) -> None:
        clocks = self.clocks if later.is_polled else self.ordered
        is_exchanged = isinstance(target := later.access.target, Value) and target.ranks > 1
        sms = self.sm[earlier.tasks] + self.program.bucket.sms * is_exchanged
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
            return  # its workers cover the units, and share the jobs out as they run
        start, end = use.start[use.start < use.end], use.end[use.start < use.end]
        if not np.array_equal([0, *end], [*start, use.access.target.size]):
            raise VerifyError(
                f"`{use.access.target.name}` is not written exactly once in each column"
            )

    def read(self, value: Value | State, use: _Use) -> None:
        if value not in self.tenants:
            task = self.program.describe(use.tasks.start)
            raise VerifyError(f"{task} reads `{value.name}`, which is not in memory by then")
        self.require_order(self.tenants[value][0], use)
        self.tenants[value].append(use)

    def write(self, value: Value, use: _Use) -> None:
        self.require_cover(use)
        buffer = self.program.plan.buffers[value]
        if (old := self.tenant_at.get(buffer.offset_bytes)) is not None:
            if self.program.bucket.polls:
                raise VerifyError(f"race: a poll for `{value.name}` may find `{old.name}`")
            for earlier in self.tenants.pop(old):
                self.require_order(earlier, use)
        self.tenants[value], self.tenant_at[buffer.offset_bytes] = [use], value

    def append(self, state: State, use: _Use) -> None:
        """Reads of this step's tokens are then held to it, as those of a value are to its write."""
        self.require_cover(use)
        if state in self.tenants and not self.program.bucket.verifies:
            raise VerifyError(f"two ops append to `{state.name}`")
        for earlier in self.tenants.get(state, ()):  # as each of a drafter's passes does
            self.require_order(earlier, use)
        self.tenants[state] = [use]

    def check_partial_sums(self, fused: FusedOp, tasks: slice) -> None:
        """The ops of one wave have slots of their own, and those of the next use them again."""
        earlier = [(op, own) for op, own in self.summing if op.wave != fused.wave]
        earlier = [(op, own) for op, own in earlier if op.wave == earlier[-1][0].wave]
        for op, own in earlier:
            if (self.ordered[tasks][:, self.sm[own]] <= self.turn[own]).any():
                raise VerifyError(f"race: `{fused.name}` may overwrite the sums of `{op.name}`")
        beside = [(op, own) for op, own in self.summing if op.wave == fused.wave]
        self.summing = [*earlier, *beside, (fused, tasks)]

    def require_awaited(self, fused: FusedOp, value: Value | State) -> None:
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
        if not (stream := fused.core.stream):
            return
        if stream.input:  # the loader waits for the task's own event
            read = (a.target for a in fused.core.accesses if a.mode == "read")
            for target in (stream.input, *(t for t in read if isinstance(t, CachedValues))):
                self.require_awaited(fused, target)
        if not (route := fused.core.rows.table or (stream.expert and stream.expert.value)):
            return
        if not any(a.mode == "read" and a.target is route for a in fused.core.accesses):
            raise VerifyError(f"only the loader of `{fused.name}` reads `{route.name}`")
        writers = self.tenants[route][0].tasks
        producers = self.program.events.producers(self.program.choice_events[route])
        if producers.tolist() != list(range(writers.start, writers.stop)):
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
        histories: set[State] = set()
        for op, fused in enumerate(self.program.plan.ops):
            polls = self.program.bucket.polls and fused.core.polls
            for access in fused.core.accesses:
                is_polled = polls and access.mode == "read"
                use = _Use(access, tasks.of_op(op), *tasks.regions(op, access), is_polled)
                if access.mode == "read":
                    self.read(access.target, use)
                elif isinstance(access.target, Value):
                    self.write(access.target, use)
                elif access.mode == "append":
                    self.append(access.target, use)
                else:
                    histories.add(access.target)
            self.check_loader(fused)
            if fused.core.uses_partial_sums:
                self.check_partial_sums(fused, tasks.of_op(op))
        for state in histories - self.tenants.keys():
            raise VerifyError(f"the loader reads `{state.name}`, which no step appends to")
        self.check_step_edge()


def _check_buffers(program: Program) -> None:
    """Buffers are identical or apart, so regions of two values compare column by column."""
    end = 0
    for buffer in sorted(set(program.plan.buffers.values()), key=lambda b: b.offset_bytes):
        if buffer.offset_bytes < end:
            raise VerifyError(f"two different buffers overlap at byte {buffer.offset_bytes}")
        end = buffer.offset_bytes + buffer.bytes
    buffers = program.plan.buffers.items()
    narrow = any(own.stride < value.size or own.ranks != value.ranks for value, own in buffers)
    narrow |= any(own.rows < program.bucket.capacity(value.rows) for value, own in buffers)
    if narrow or end > program.plan.activation_bytes:
        raise VerifyError("a value does not fit its buffer")


def verify(program: Program) -> Program:
    _check_tables(program)
    _check_buffers(program)
    _Sweep(program).run()
    return program
