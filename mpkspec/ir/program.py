"""The stages between a graph and a program that SMs can run. Each prints as text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np

from mpkspec.ir.bucket import Bucket
from mpkspec.ir.cores.base import Access, Core
from mpkspec.ir.graph import Graph
from mpkspec.ir.layout import Buffer, Pack
from mpkspec.ir.records import STEP_EVENT
from mpkspec.ir.state import FixedState, KvCache, StatePlace
from mpkspec.ir.values import Array, Value


def concatenated_ranges(low: Array, high: Array) -> Array:
    """Each range [low, high) in turn, as one array."""
    sizes = high - low
    return np.asarray(np.arange(sizes.sum()) + np.repeat(high - np.cumsum(sizes), sizes))


@dataclass(frozen=True, eq=False)
class FusedOp:
    core: Core
    members: tuple[Value, ...]  # the steps that it computes, in order; it writes the last
    main: Value  # the one that it is named after: a matmul or attention, if it has one
    name: str
    wave: int = 0  # the longest chain of ops before it

    def __str__(self) -> str:
        members = ", ".join(f"{value.name} ({value.op})" for value in self.members)
        return f"{self.name}: {self.core.name} of {members}  # {self.main.origin}"


@dataclass(frozen=True)
class Refusal:
    """Why `value` goes through memory on its way to `reader`."""

    value: Value
    reader: Value
    reason: str


@dataclass(frozen=True)
class OpGraph:
    source: Graph
    ops: tuple[FusedOp, ...]  # each after those that it reads from
    refusals: tuple[Refusal, ...]

    def __str__(self) -> str:
        return "\n".join(f"op {i} wave {op.wave} {op}" for i, op in enumerate(self.ops))


@dataclass(frozen=True)
class Plan:
    """Ops with a place for everything. All buckets share the weights and the pages."""

    graph: OpGraph
    buffers: Mapping[Value, Buffer]
    activation_bytes: int
    weight_offsets: Mapping[Pack, int]
    weight_bytes: int
    state_places: Mapping[KvCache, StatePlace]
    page_windows: tuple[int | None, ...]  # of each group of layers that shares a page table
    page_bytes: int
    first_blocks: Mapping[FixedState, int]  # in a sequence's fixed pages, in blocks of its own size
    fixed_pages: int  # that each sequence has, in a page table after those of the windows
    choice_starts: Mapping[Value, int]  # of each route, among a row's chosen experts
    choices: int  # of experts, for a row in all layers

    @property
    def ops(self) -> tuple[FusedOp, ...]:
        return self.graph.ops

    @property
    def ranks(self) -> int:
        """Each has all this to itself, and runs the same programs."""
        return self.graph.source.ranks

    @property
    def page_groups(self) -> int:
        """The page tables of a sequence."""
        return len(self.page_windows) + bool(self.fixed_pages)

    @property
    def waves(self) -> list[list[int]]:
        """The numbers of the ops of each."""
        return [list(ops) for _, ops in groupby(range(len(self.ops)), lambda i: self.ops[i].wave)]

    @property
    def decode_parts(self) -> int:
        """The most parts that a step's decoding rows have their contexts split into."""
        return max((op.core.decode_parts for op in self.ops), default=0)

    def __str__(self) -> str:
        buffers = [
            f"buffer {value.name} {buffer.dtype}[{buffer.rows}, {buffer.stride}] "
            f"at {buffer.offset_bytes}"
            for value, buffer in self.buffers.items()
        ]
        weights = [
            f"weights {', '.join(tensor.name for tensor in pack.tensors)} at {offset}"
            for pack, offset in self.weight_offsets.items()
        ]
        caches = [
            f"cache {state.name} at {place.offset_bytes} in page group {place.page_group}"
            for state, place in self.state_places.items()
        ]
        fixed = [f"state {s.name} at block {first}" for s, first in self.first_blocks.items()]
        return "\n".join([str(self.graph), *buffers, *weights, *caches, *fixed])


@dataclass(frozen=True, eq=False)
class Tasks:
    """Tasks in the order of their ops and units, and the order in which each SM runs its own."""

    op: Array
    first: Array  # the units [first, last) of the op
    last: Array
    queue: Array  # tasks, SM after SM
    queue_start: Array  # [SMs + 1], into `queue`
    ranks: int = 1  # whose SMs these are, in turn; see ir/spread.py

    def __len__(self) -> int:
        return len(self.op)

    @cached_property
    def _op_start(self) -> list[int]:
        return list(np.searchsorted(self.op, np.arange(self.op[-1] + 2)).tolist())

    def of_op(self, op: int) -> slice:
        return slice(self._op_start[op], self._op_start[op + 1])

    @cached_property
    def index_in_queue(self) -> Array:
        return np.argsort(self.queue)

    @cached_property
    def sm(self) -> Array:
        return np.searchsorted(self.queue_start, self.index_in_queue, side="right") - 1

    @cached_property
    def rank_sms(self) -> int:
        return (len(self.queue_start) - 1) // self.ranks

    @cached_property
    def rank(self) -> Array:
        return self.sm // self.rank_sms

    def name_sm(self, sm: int) -> str:
        rank, own = divmod(sm, self.rank_sms)
        return f"SM {own} of rank {rank}" if self.ranks > 1 else f"SM {sm}"

    @cached_property
    def turn(self) -> Array:
        """How many tasks come before each on its SM."""
        return np.asarray(self.index_in_queue - self.queue_start[self.sm])

    @cached_property
    def before(self) -> Array:
        """The task before each on its SM. It means nothing where `turn` is 0."""
        return np.asarray(self.queue[self.index_in_queue - 1])

    def regions(self, op: int, access: Access) -> tuple[Array, Array]:
        own = self.of_op(op)
        return access.region(self.first[own], self.last[own])


@dataclass(frozen=True, eq=False)
class Events:
    """Counters. A task waits for one to reach its count, and adds one to each that it signals.

    Waiting for STEP_EVENT means needing only the step before, which every task does anyway.
    """

    wait: Array  # [tasks]
    count: Array  # [events], signals a step
    signal_task: Array  # pairs of a task and an event, sorted by task
    signal_event: Array
    # The events whose signals go to the counters of every rank.
    shared: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @cached_property
    def is_shared(self) -> Array:
        return np.isin(np.arange(len(self.count)), self.shared)

    @cached_property
    def _signal_start(self) -> Array:
        return np.searchsorted(self.signal_task, np.arange(len(self.wait) + 1))

    @cached_property
    def _by_event(self) -> tuple[Array, Array]:
        order = np.argsort(self.signal_event, kind="stable")
        starts = np.searchsorted(self.signal_event[order], np.arange(len(self.count) + 1))
        return self.signal_task[order], starts

    def signals(self, task: int) -> Array:
        return self.signal_event[self._signal_start[task] : self._signal_start[task + 1]]

    def signals_of(self, tasks: Array) -> Array:
        starts = self._signal_start
        return self.signal_event[concatenated_ranges(starts[tasks], starts[tasks + 1])]

    def latest_producers(self, ended: Array) -> Array:
        """For each event, the producer that ended last."""
        tasks, starts = self._by_event
        times = ended[tasks]
        is_last = times == np.repeat(np.maximum.reduceat(times, starts[:-1]), np.diff(starts))
        return np.maximum.reduceat(np.where(is_last, tasks, 0), starts[:-1])

    def producers(self, event: int) -> Array:
        tasks, starts = self._by_event
        return tasks[starts[event] : starts[event + 1]]


def name_units(unit: str, first: int, last: int) -> str:
    """`last` is included."""
    return f"{unit} {first}" if first == last else f"{unit}s {first}..{last}"


@dataclass(frozen=True)
class OpLabel:
    """How messages name an op's tasks."""

    name: str
    layer: int | None
    unit: str
    place: str

    def of_task(self, tasks: Tasks, task: int) -> str:
        first, last = tasks.first.item(task), tasks.last.item(task) - 1
        layer = "" if self.layer is None else f" of layer {self.layer}"
        units, sm = name_units(self.unit, first, last), tasks.name_sm(tasks.sm.item(task))
        return f"`{self.name}`{layer}, {units}, on {sm} ({self.place})"


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    bucket: Bucket
    tasks: Tasks

    @cached_property
    def _labels(self) -> list[OpLabel]:
        return [
            OpLabel(op.name, op.main.origin.layer, op.core.unit, str(op.main.origin))
            for op in self.plan.ops
        ]

    def describe(self, task: int) -> str:
        return self._labels[int(self.tasks.op[task])].of_task(self.tasks, task)

    def __str__(self) -> str:
        return "\n".join(f"task {task} {self.describe(task)}" for task in self.tasks.queue.tolist())


@dataclass(frozen=True)
class Program(Schedule):
    events: Events
    choice_events: Mapping[Value, int]  # what says that a route, or a table of pairs, is written

    @cached_property
    def counted(self) -> Events:
        """The events that have counters. Where tasks poll, the others only say who feeds whom."""
        if not self.bucket.polls:
            return self.events
        events, polls = self.events, np.array([op.core.polls for op in self.plan.ops])
        wait = np.where(polls[self.tasks.op], STEP_EVENT, events.wait)
        kept = np.isin(events.signal_event, wait)
        count = np.bincount(events.signal_event[kept], minlength=len(events.count))
        signals = events.signal_task[kept], events.signal_event[kept]
        return Events(wait, count, *signals, events.shared)

    def __str__(self) -> str:
        events = self.events
        waits, counts = events.wait.tolist(), events.count.tolist()
        is_shared = events.is_shared.tolist()
        signals = [""] * len(waits)
        pairs = zip(events.signal_task.tolist(), events.signal_event.tolist(), strict=True)
        for task, event in pairs:
            signals[task] += f" e{event}" + " (on all ranks)" * is_shared[event]
        return "\n".join(
            f"task {task} {self.describe(task)} waits e{waits[task]} x{counts[waits[task]]} "
            f"signals{signals[task]}"
            for task in self.tasks.queue.tolist()
        )
