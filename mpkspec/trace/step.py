"""Accounts for every nanosecond of every SM in one step, and finds its critical path."""

from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property

import numpy as np

from mpkspec.ir.records import STEP_EVENT
from mpkspec.ir.values import Array
from mpkspec.trace.format import BEGAN, ENDED, READY, STARVED, Timeline
from mpkspec.trace.hang import finished_tasks, silent_producers


class State(IntEnum):
    """What an SM is doing. A task passes through the first five, in this order."""

    WAITING = 0  # for a producer that has not ended
    COMMUNICATION = 1  # its own rank's producers have ended, and it waits to hear from the others
    HANDOFF = 2  # the producers and the SM's last task have ended, but this one has not seen it yet
    WORKING = 3
    STARVED = 4  # of weights
    IDLE = 5  # the SM has no task left in the step

    @property
    def label(self) -> str:
        return ("waiting", "communication", "hand-off", "working", "starved", "idle")[self]


TASK_STATES = len(State) - 1


def shown(states: Iterable[State], *timelines: Timeline) -> list[State]:
    """Without communication, unless one of the timelines has several ranks."""
    has_ranks = any(timeline.tasks.ranks > 1 for timeline in timelines)
    return [state for state in states if has_ranks or state != State.COMMUNICATION]


def _own_rank_fired(timeline: Timeline, ended: Array) -> Array:
    """For each task, when the last of its producers on its own rank ended."""
    tasks, events = timeline.tasks, timeline.events
    senders, latest = events.signal_task, np.zeros((len(events.count), tasks.ranks), np.int64)
    np.maximum.at(latest, (events.signal_event, tasks.rank[senders]), ended[senders])
    return np.asarray(latest[events.wait, tasks.rank])


class Step:
    """Times are in ns from the step's start, which is the end of the step before."""

    def __init__(self, timeline: Timeline, index: int) -> None:
        self.timeline, self.index = timeline, index
        tasks, events, times = timeline.tasks, timeline.events, timeline.steps.times[index]
        before_ns = timeline.end_ns(index - 1) if index else 0
        self.start_ns = int(max(times[:, BEGAN].min(), before_ns))
        self.ready, self.ended = np.maximum(times[:, [READY, ENDED]] - self.start_ns, 0).T
        self.length_ns = max(1, int(self.ended.max()))
        # When each task's SM had finished the task before it.
        self.free: Array = np.where(tasks.turn > 0, self.ended[tasks.before], 0)

        self.has_producer: Array = events.wait != STEP_EVENT
        self.blamed: Array = events.latest_producers(self.ended)[events.wait]
        fired = np.where(self.has_producer, self.ended[self.blamed], 0)
        starved = times[:, STARVED]
        if timeline.kind.polls:  # an expert's wait for its route is stamped as one for a tile
            is_expert = np.array([op.runs_an_expert for op in timeline.manifest.ops])[tasks.op]
            routed = np.where(is_expert, np.clip(fired, self.ready, self.ended), self.ready)
            self.ready, starved = routed, np.maximum(starved - (routed - self.ready), 0)
        hang = timeline.hang if self.hung else None
        self.silenced = silent_producers(hang, tasks, events) if hang else {}
        for task, producer in self.silenced.items():
            self.blamed[task], fired[task] = producer, self.ready[task]
        self.held_by_producer: Array = self.has_producer & (fired >= self.free)
        self.runnable: Array = np.clip(fired, self.free, self.ready)
        starved = np.minimum(starved, self.ended - self.ready)
        # Whether a task must hear from other ranks. An SM hears of the step before only once.
        self.is_remote = events.is_shared[events.wait] & (self.has_producer | (tasks.turn == 0))
        listens = heard = self.runnable
        if tasks.ranks > 1:
            own = np.where(self.has_producer, _own_rank_fired(timeline, self.ended), 0)
            listens = np.where(self.is_remote, np.clip(own, self.free, self.runnable), listens)
            heard = np.where(self.is_remote, self.ready, heard)
        # [tasks, 6]: when each of a task's states begins, and when it ends
        self.bounds = np.stack(
            [self.free, listens, heard, self.ready, self.ended - starved, self.ended], 1
        )
        self.spent: Array = np.diff(self.bounds, axis=1)  # [tasks, 5], by State

    @property
    def position(self) -> int:
        return int(self.timeline.steps.position[self.index])

    @property
    def hung(self) -> bool:
        return bool(self.timeline.hang) and self.index == len(self.timeline.steps) - 1

    @cached_property
    def finished(self) -> Array:
        hang = self.timeline.hang
        return finished_tasks(self.timeline.tasks, hang.stuck if hang and self.hung else ())

    @cached_property
    def barrier_ns(self) -> Array:
        """For each rank, how long all its SMs wait at the step's end for the slowest rank."""
        tasks, ended = self.timeline.tasks, np.zeros(self.timeline.tasks.ranks, np.int64)
        np.maximum.at(ended, tasks.rank, self.ended)
        return np.asarray((ended.max() - ended) * (not self.hung))

    @cached_property
    def by_sm(self) -> Array:
        """[SMs, 6], by State. Each row adds up to the step."""
        sm, sms = self.timeline.tasks.sm, self.timeline.kind.sms
        busy = np.stack([np.bincount(sm, column, sms) for column in self.spent.T], axis=1)
        busy[:, State.COMMUNICATION] += np.repeat(self.barrier_ns, self.timeline.tasks.rank_sms)
        return np.column_stack([busy, self.length_ns - busy.sum(axis=1)]).astype(np.int64)

    @cached_property
    def held_by(self) -> Array:
        """For each task, the one whose end let it start, or -1 for the first of a chain."""
        tasks = self.timeline.tasks
        on_its_sm = np.where(tasks.turn > 0, tasks.before, -1)
        return np.where(self.held_by_producer, self.blamed, on_its_sm)

    @cached_property
    def waits_by_cause(self) -> tuple[Array, Array, Array]:
        """Waiters, the tasks to blame, and the ns. A task may wait for several in turn.

        While a producer is itself held up, the blame passes to whatever holds it up.
        """
        waiter = np.flatnonzero(self.spent[:, State.WAITING])
        culprit, (since, until) = self.blamed[waiter], self.bounds[waiter, :2].T
        found = [(waiter[:0], culprit[:0], since[:0])]
        while len(waiter):
            passes = (self.runnable[culprit] > since) & (self.held_by[culprit] >= 0)
            own_from = np.where(passes, np.minimum(self.runnable[culprit], until), since)
            found.append((waiter, culprit, until - own_from))
            waiter, since, until = waiter[passes], since[passes], own_from[passes]
            culprit = self.held_by[culprit[passes]]
        waiters, culprits, waited_ns = map(np.concatenate, zip(*found, strict=True))
        return waiters, culprits, waited_ns

    @cached_property
    def critical_path(self) -> Array:
        """From the first task to the last. Each could start only when the one before it ended."""
        path = [len(self.ended) - 1 - int(self.ended[::-1].argmax())]
        while (before := int(self.held_by[path[-1]])) >= 0:
            path.append(before)
        return np.array(path[::-1])

    @cached_property
    def critical_bounds(self) -> Array:
        """Of the path's tasks, each from the end of the one before it."""
        path = self.critical_path
        return np.asarray(np.maximum(self.bounds[path], self.runnable[path, None]))

    @cached_property
    def is_critical(self) -> Array:
        critical = np.zeros(len(self.ended), bool)
        critical[self.critical_path] = True
        return critical

    @cached_property
    def slack(self) -> Array:
        """How much later each task could have ended without delaying the step."""
        tasks, events = self.timeline.tasks, self.timeline.events
        sms, waits = tasks.sm.tolist(), events.wait.tolist()
        takes = (self.ended - self.runnable).tolist()
        signals = list(zip(events.signal_task.tolist(), events.signal_event.tolist(), strict=True))
        # The latest that each SM may come free, and each event fire, for the tasks seen so far.
        sm_due = [self.length_ns] * self.timeline.kind.sms
        event_due = [self.length_ns] * len(events.count)
        latest = [0] * len(tasks)
        for task in reversed(range(len(tasks))):
            due = sm_due[sms[task]]
            while signals and signals[-1][0] == task:
                due = min(due, event_due[signals.pop()[1]])
            latest[task] = due
            sm_due[sms[task]] = due = due - takes[task]
            event_due[waits[task]] = min(event_due[waits[task]], due)
        return np.asarray(np.maximum(latest - self.ended, 0))

    def waiters(self, task: int) -> Array:
        events = self.timeline.events
        return np.flatnonzero(np.isin(events.wait, events.signals(task)) & self.has_producer)
