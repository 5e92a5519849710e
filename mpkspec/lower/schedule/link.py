"""Finds dependencies from overlapping regions, and merges them into counted events.

An op's tasks cover its columns in order, so the producers that a task needs from one op are a run
of adjacent tasks. Tasks that need the same runs share an event.

Where a buffer is exchanged, those tasks are needed on every rank, and the event is shared.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from mpkspec.ir.program import Events, Program, Schedule, concatenated_ranges
from mpkspec.ir.records import STEP_EVENT
from mpkspec.ir.state import State
from mpkspec.ir.values import Array, Value

Runs = tuple[Array, Array]  # for each task of an op, the run [low, high) of another op's tasks

# Sets of earlier ops are bit masks, with bit i for the op i places back. Forgetting those further
# back keeps the pass linear, and at worst leaves a wait that was not needed.
_REMEMBERED = (1 << 2048) - 1


@dataclass(frozen=True)
class _Use:
    op: int
    start: Array  # columns, for each task of the op
    end: Array

    def overlapping(self, later: "_Use") -> Runs:
        low = np.searchsorted(self.end, later.start, side="right")
        return low, np.searchsorted(self.start, later.end, side="left")


@dataclass
class _Slot:
    writers: list[_Use] = field(default_factory=list)
    readers: list[_Use] = field(default_factory=list)


@dataclass
class _Ended:
    """Masks of earlier ops."""

    before_any: int = 0  # those that end before any of an op's tasks starts
    before_all: int = 0  # and those that have ended once all its tasks have

    def add(self, earlier: "_Ended", distance: int, each_needs_all: bool, all_needed: bool) -> None:
        some, every = earlier.before_any << distance, earlier.before_all << distance
        self.before_any = (self.before_any | (every if each_needs_all else some)) & _REMEMBERED
        self.before_all = (self.before_all | (every if all_needed else some)) & _REMEMBERED


class _Linker:
    def __init__(self, schedule: Schedule) -> None:
        self.plan, self.tasks = schedule.plan, schedule.tasks
        self.polls = schedule.bucket.polls
        self.slots: dict[int | State, _Slot] = defaultdict(_Slot)  # by offset, for a value
        self.summing: list[list[int]] = [[]]  # by wave, the ops that use partial sums
        self.here: list[_Ended] = []  # for each op, what has ended on its own rank
        self.everywhere: list[_Ended] = []  # and on all
        self.unawaited: set[int] = set()  # ops with a task that nothing waits for
        self.events: dict[tuple[tuple[tuple[int, int], ...], bool], int] = {}  # by runs, and shared
        self.wait = np.full(len(self.tasks), STEP_EVENT)

    def size(self, op: int) -> int:
        tasks = self.tasks.of_op(op)
        return int(tasks.stop - tasks.start)

    def event(self, runs: tuple[tuple[int, int], ...], is_shared: bool = False) -> int:
        return self.events.setdefault((runs, is_shared), len(self.events) + 1)

    def conflicts(self, op: int) -> tuple[dict[int, Runs], set[int]]:
        """Reads after writes, and writes after both, by earlier op; and which span the ranks."""
        found: dict[int, Runs] = {}
        remote = set()
        for access in self.plan.ops[op].core.accesses:
            if access.mode == "history":
                continue  # STEP_EVENT orders it after the appends of earlier steps
            target, writes = access.target, access.mode != "read"
            is_value = isinstance(target, Value)
            slot = self.slots[self.plan.buffers[target].offset_bytes if is_value else target]  # type: ignore[index]
            use = _Use(op, *self.tasks.regions(op, access))
            for earlier in slot.writers + (slot.readers if writes else []):
                low, high = earlier.overlapping(use)
                if earlier.op in found:
                    low = np.minimum(low, found[earlier.op][0])
                    high = np.maximum(high, found[earlier.op][1])
                # Never empty, as where a buffer's last tenant was narrower.
                low = np.minimum(low, self.size(earlier.op) - 1)
                found[earlier.op] = low, np.maximum(high, low + 1)
                if isinstance(target, Value) and target.ranks > 1:
                    remote.add(earlier.op)
            if writes:
                slot.writers, slot.readers = [use], []
            else:
                slot.readers.append(use)
        return found | self.earlier_partial_sums(op), remote

    def earlier_partial_sums(self, op: int) -> dict[int, Runs]:
        """Each wave's matmuls use the same slots for them, so all of the last must have ended."""
        ops = self.plan.ops
        if not ops[op].core.uses_partial_sums:
            return {}
        if not self.summing[-1] or ops[self.summing[-1][0]].wave != ops[op].wave:
            self.summing.append([])
        self.summing[-1].append(op)
        zeros = np.zeros(self.size(op), np.int64)
        return {earlier: (zeros, zeros + self.size(earlier)) for earlier in self.summing[-2]}

    def prune(self, op: int, needs: dict[int, Runs], remote: set[int]) -> dict[int, Runs]:
        """Drops the ops that are known to have ended once the later ones' runs have."""
        kept: dict[int, Runs] = {}
        here, everywhere = _Ended(before_all=1), _Ended()
        for earlier in sorted(needs, reverse=True):
            distance, (low, high), size = op - earlier, needs[earlier], self.size(earlier)
            if (everywhere if earlier in remote else here).before_any >> distance & 1:
                continue
            kept[earlier] = needs[earlier]
            each_needs_all = low[-1] == 0 and high[0] == size
            all_are_needed = bool(low[0] == 0 and high[-1] == size and (low[1:] <= high[:-1]).all())
            on_peers = (self.here if earlier in remote else self.everywhere)[earlier]
            here.add(self.here[earlier], distance, each_needs_all, all_are_needed)
            everywhere.add(on_peers, distance, each_needs_all, all_are_needed)
            if all_are_needed:
                self.unawaited.discard(earlier)
        self.here.append(here)
        self.everywhere.append(everywhere)
        self.unawaited.add(op)
        return kept

    def add_events(self, op: int, needs: dict[int, Runs], remote: set[int]) -> None:
        needs, runs = self.prune(op, needs, remote), []
        for earlier, (low, high) in needs.items():
            base = self.tasks.of_op(earlier).start
            runs.append(zip((low + base).tolist(), (high + base).tolist(), strict=True))
        if runs:
            is_shared, keys = not remote.isdisjoint(needs), zip(*runs, strict=True)
            self.wait[self.tasks.of_op(op)] = [self.event(key, is_shared) for key in keys]

    def choice_events(self) -> dict[Value, int]:
        """For each route or table of pairs that says which weights to load, an event of its own."""
        streams = (fused.core.stream for fused in self.plan.ops)
        choosers = {stream.expert.value for stream in streams if stream and stream.expert}
        choosers.update(filter(None, (fused.core.rows.table for fused in self.plan.ops)))
        found = {}
        for op, fused in enumerate(self.plan.ops):
            if fused.members[-1] in choosers:
                key = ((self.tasks.of_op(op).start, self.tasks.of_op(op).stop),)
                found[fused.members[-1]] = self.event(key)
        return found

    def close_step(self, last: int) -> None:
        """The last task opens the next step, so every other must come before it."""
        tasks = self.tasks
        if self.polls:  # which orders nothing but the data, so each SM releases all its work once
            ends = tasks.queue[np.unique(tasks.queue_start[1:]) - 1]
            ends = np.where(ends == len(tasks) - 1, tasks.before[ends], ends)
            key = tuple((task, task + 1) for task in np.unique(ends).tolist())
            # Shared, or a token could come of what a rank put after it had missed a deadline.
            self.wait[-1] = self.event(key, self.plan.ranks > 1)
        else:
            needs = {op: (np.array([0]), np.array([self.size(op)])) for op in self.unawaited}
            conflicts, remote = self.conflicts(last)
            self.add_events(last, conflicts | needs, remote)

    def link(self) -> Events:
        last = len(self.plan.ops) - 1
        for op in range(last):
            self.add_events(op, *self.conflicts(op))
        self.close_step(last)
        runs = [(STEP_EVENT, len(self.tasks) - 1, len(self.tasks))]
        runs += [(event, *run) for (key, _), event in self.events.items() for run in key]
        event, low, high = np.array(runs).T
        signal_task, signal_event = concatenated_ranges(low, high), np.repeat(event, high - low)
        order = np.argsort(signal_task, kind="stable")
        shared = np.flatnonzero([self.plan.ranks > 1, *(is_shared for _, is_shared in self.events)])
        signals = signal_task[order], signal_event[order]
        return Events(self.wait, np.bincount(signal_event), *signals, shared)


def link(schedule: Schedule) -> Program:
    linker = _Linker(schedule)
    choice_events = linker.choice_events()
    return Program(schedule.plan, schedule.bucket, schedule.tasks, linker.link(), choice_events)
