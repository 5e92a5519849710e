"""Means over steps, for each task and for groups of ops."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.trace.analysis.exchanges import Overlap, exchanges, overlaps
from mpkspec.trace.analysis.peers import Peers
from mpkspec.trace.format import Op, Timeline
from mpkspec.trace.log import Contents
from mpkspec.trace.step import TASK_STATES, State, Step

# A task is singled out when it costs both this much time and this share of the step,
_LEAST_OVERRUN_NS, _LEAST_OVERRUN_SHARE = 2000, 0.005
_LEAST_OWN_SHARE = 0.05  # and this share of its own time


@dataclass(frozen=True)
class Total:
    """Some ops' share of a step. Times are in ns, and all but `critical_ns` are means over SMs."""

    ops: tuple[Op, ...]
    tasks: Array
    spent_ns: Array  # by State, in their own tasks
    caused_ns: float  # of others' waiting, blamed on them
    critical_ns: float  # of the critical path
    bytes: float  # on one GPU
    flops: float  # likewise
    floor_ns: float | None

    @property
    def times(self) -> int:
        """How often a step runs these ops. A router's top-k experts count as one run."""
        return len({op.wave for op in self.ops})

    @property
    def cost_ns(self) -> float:
        """With waits moved to whoever caused them. All costs and the idle time make the step."""
        return float(self.spent_ns[State.COMMUNICATION :].sum()) + self.caused_ns


class Totals:
    """Arrays by task, of the mean over the steps."""

    def __init__(self, timeline: Timeline, steps: Sequence[int] | None = None) -> None:
        """By default over the selected steps that ended, but not the first, which starts cold."""
        self.timeline, count = timeline, len(timeline.tasks)
        ended = len(timeline.steps) - bool(timeline.hang)
        self.steps = steps or [i for i in timeline.shown if 0 < i < ended] or timeline.shown[:1]
        self.spent, self.critical = np.zeros((2, count, TASK_STATES))
        self.caused, self.critical_share, self.overrun = np.zeros((3, count))
        self.by_sm = np.zeros((timeline.kind.sms, len(State)))
        self.lengths_ns: list[int] = []
        folds = len(timeline.manifest.folds)
        self.waits_between = np.zeros((folds, folds))  # the waiter's fold, and the producer's
        self.exchanges = exchanges(timeline)
        self._overlaps = np.zeros((len(self.exchanges), len(Overlap._fields)))
        for index in self.steps:
            self._add(Step(timeline, index), 1 / len(self.steps))

    def _add(self, step: Step, weight: float) -> None:
        path, (waiter, culprit, waited_ns) = step.critical_path, step.waits_by_cause
        self.lengths_ns.append(step.length_ns)
        self.spent += step.spent * weight
        self.by_sm += step.by_sm * weight
        self.caused += np.bincount(culprit, waited_ns * weight, len(self.caused))
        self.critical[path] += np.diff(step.critical_bounds, axis=1) * weight
        self.critical_share[path] += weight
        self.overrun[path] += self._overruns(step) * weight
        fold = self.timeline.fold
        pairs = fold[waiter] * len(self.waits_between) + fold[culprit]
        sums = np.bincount(pairs, waited_ns * weight, self.waits_between.size)
        self.waits_between += sums.reshape(self.waits_between.shape)
        # The wait at the barrier between steps counts for each rank's last task.
        ranks, rank_sms = self.timeline.tasks.ranks, self.timeline.tasks.rank_sms
        self.spent[-ranks:, State.COMMUNICATION] += step.barrier_ns * rank_sms * weight
        self._overlaps += np.reshape(overlaps(step, self.exchanges), self._overlaps.shape) * weight

    def overlap(self, chosen: Sequence[int] | None = None) -> Overlap:
        """The sum over those of `exchanges`, or over all."""
        own = self._overlaps if chosen is None else self._overlaps[list(chosen)]
        return Overlap(*own.sum(axis=0).tolist())

    @cached_property
    def peers(self) -> Peers:
        return Peers(self.timeline, self.steps)

    def _overruns(self, step: Step) -> Array:
        """How much longer than its peers each critical task ran."""
        run = step.ended - step.ready
        return np.asarray(np.maximum(run - self.peers.typical(run), 0)[step.critical_path])

    @cached_property
    def slow_ns(self) -> Array:
        """For a task that stands out from its peers, by how much when it is critical. Else 0."""
        is_slow = self.overrun >= max(_LEAST_OVERRUN_NS, _LEAST_OVERRUN_SHARE * self.step_ns)
        is_slow &= self.overrun >= _LEAST_OWN_SHARE * self.critical[:, State.WORKING :].sum(axis=1)
        # One that is only starved for longer than its peers is not at fault.
        working = self.spent[:, State.WORKING]
        is_slow &= working - self.peers.typical(working) >= self.overrun / 2
        return np.asarray(self.overrun * is_slow / np.where(is_slow, self.critical_share, 1))

    @property
    def step_ns(self) -> float:
        return float(np.mean(self.lengths_ns))

    @cached_property
    def context(self) -> float:
        """Cached tokens."""
        return float(self.timeline.steps.position[list(self.steps)].mean())

    @cached_property
    def contents(self) -> Contents:
        return Contents(*np.mean([self.timeline.contents[i] for i in self.steps], axis=0).tolist())

    @cached_property
    def bytes(self) -> Array:
        if not self.timeline.is_logged:
            return self.timeline.memory_bytes(self.context)
        return np.asarray(self.timeline.steps.memory_bytes[list(self.steps)].mean(axis=0))

    @cached_property
    def flops(self) -> Array:
        """All 0 in a trace of version 1."""
        if not self.timeline.is_logged:
            return np.zeros(len(self.timeline.tasks))
        return np.asarray(self.timeline.steps.flops[list(self.steps)].mean(axis=0))

    @property
    def hung(self) -> bool:
        """Whether the figures are of a step that never ended."""
        return bool(self.timeline.hang) and len(self.timeline.steps) - 1 in self.steps

    @property
    def is_serial(self) -> bool:
        """On the CPU tasks take turns, so their waits say nothing."""
        return self.timeline.manifest.measured_on == "cpu"

    @property
    def communication_ns(self) -> float:
        """Its part of the critical path."""
        return float(self.critical[:, State.COMMUNICATION].sum())

    @property
    def floor_ns(self) -> float | None:
        floors = [ns for step in self.steps if (ns := self.timeline.floor_ns(step)) is not None]
        return float(np.mean(floors)) if floors and not self.hung else None

    def grouped(self, key: Callable[[Op], Hashable]) -> list[Total]:
        ops, tasks, sms = self.timeline.manifest.ops, self.timeline.tasks, self.timeline.kind.sms
        groups: dict[Hashable, list[int]] = {}
        for number, op in enumerate(ops):
            groups.setdefault(key(op), []).append(number)
        totals = []
        for numbers in groups.values():
            own = np.concatenate([np.arange(s.start, s.stop) for s in map(tasks.of_op, numbers)])
            size_bytes = float(self.bytes[own].sum()) / self.timeline.manifest.gpus
            totals.append(
                Total(
                    ops=tuple(ops[number] for number in numbers),
                    tasks=own,
                    spent_ns=self.spent[own].sum(axis=0) / sms,
                    caused_ns=float(self.caused[own].sum()) / sms,
                    critical_ns=float(self.critical[own].sum()),
                    bytes=size_bytes,
                    flops=float(self.flops[own].sum()) / self.timeline.manifest.gpus,
                    floor_ns=self.timeline.manifest.read_ns(size_bytes),
                )
            )
        return totals

    @cached_property
    def folds(self) -> list[Total]:
        """In the order of the manifest's folds."""
        return self.grouped(lambda op: op.fold_key)

    def worst(self, tasks: Array) -> int:
        """The one to look at: longest on the critical path, or else the most waited for."""
        return int(tasks[np.lexsort((self.caused[tasks], self.critical[tasks].sum(axis=1)))[-1]])
