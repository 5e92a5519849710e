"""What a trace holds. docs/trace-format.md describes the file."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from mpkspec.ir.bucket import ROUNDS
from mpkspec.ir.cores.base import Mode
from mpkspec.ir.program import Events, OpLabel, Tasks
from mpkspec.ir.values import Array, visible
from mpkspec.schema import limits
from mpkspec.trace.colours import op_colour
from mpkspec.trace.log import OUTPUTS, Contents, Log, Requests, empty

FORMAT, VERSION = "mpkspec-trace", 2

# The last axis of Steps.times. STARVED is a duration, and the others count from the trace's start.
BEGAN, READY, STARVED, ENDED = range(4)
STAMPS = [BEGAN, READY, ENDED]

_PUT_BYTES = 4  # of a column: puts are float32

MeasuredOn = Literal["gpu", "cpu", "simulated"]
Awaited = Literal["event", "step", "tile", "data"]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Positive = Annotated[int, Field(ge=1, lt=1 << 62)]
Item = TypeVar("Item")
Many = Annotated[tuple[Item, ...], Field(fail_fast=True)]  # many wrong items give one error


class Part(BaseModel):
    """Unknown keys are ignored, so that a later release can add some within a version."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class SourceFile(Part):
    name: str
    text: str


class Place(Part):
    source: Count  # in Manifest.sources
    line: Positive
    column: Positive


class Member(Part):
    """One step of the spec."""

    name: str
    op: str
    size: Positive
    place: Place
    callers: Many[Place]


class Region(Part):
    """Each `share` units in turn touch the next `columns` columns; 0 columns means all."""

    mode: Mode
    name: str
    size: Positive
    columns: Count
    share: Positive
    producer: Count | None  # the op that wrote what is read
    exchanged: bool = False  # every rank puts its own columns into the memory of all


class Weight(Part):
    name: str
    shape: Many[Positive]


class Op(Part):
    name: str
    core: str
    unit: str
    units: Positive
    layer: Count | None
    wave: Count
    members: Annotated[Many[Member], Field(min_length=1)]
    main: Count  # in `members`
    regions: Many[Region]
    weights: Many[Weight]
    unit_bytes: Count  # that the loader streams for a unit
    unit_bytes_per_token: Count  # and more for each cached token
    window: Positive | None = None  # of which it sees fewer than this
    splits: Positive = 1  # and shares those out with so many units
    choices: tuple[Count, Count] | None = None  # the experts that it chooses or runs, as a range
    only_outputs: bool = False  # it runs for the rows whose logits are wanted, and not for all
    format: str | None = None  # of a matmul's weights, unless they are bf16

    @property
    def place(self) -> Place:
        return self.members[self.main].place

    @property
    def fold_key(self) -> Hashable:
        """The same for an op in every layer. The ops that share a key are called a *fold*."""
        return self.name, self.place, self.members[self.main].callers

    @property
    def runs_an_expert(self) -> bool:
        return bool(self.choices and self.unit_bytes)

    @property
    def has_workers(self) -> bool:
        """Each of its tasks runs whichever jobs fall to it."""
        return self.unit == "worker"

    @property
    def put_bytes(self) -> int:
        """That a rank writes into each peer's memory, for a row."""
        return sum(r.size * _PUT_BYTES for r in self.regions if r.exchanged and r.mode == "write")

    def _cached_bytes(self, context: float) -> float:
        return self.unit_bytes_per_token * visible(context, self.window)

    def streamed_bytes(self, context: float) -> float:
        return self.unit_bytes + self._cached_bytes(context) / self.splits

    def memory_bytes(self, context: float) -> float:
        """For a unit. Bytes of a cache that several units stream leave memory once."""
        sharers = max((r.share for r in self.regions if r.mode == "history"), default=1)
        return self.unit_bytes + self._cached_bytes(context) / sharers


class Kind(Part):
    """A bucket, with its kernel."""

    name: str
    rows: Positive
    sms: Positive
    ring_slots: Annotated[Positive, Field(le=1024)]
    tiles_in_flight: Annotated[Positive, Field(le=1024)]
    prefetch_tiles: Annotated[Count, Field(le=1024)]
    register_tiles: Annotated[Count, Field(le=1024)] = 0
    cuda: str
    op_lines: Many[tuple[Positive, Positive]]  # for each op, its first and last line of CUDA
    line_map: dict[Positive, Place]  # from lines of CUDA
    ops: Annotated[Many[Op], Field(min_length=1)] | None = None  # if not the manifest's
    rows_are: Literal["next", "batch", "wide"] = "next"  # a batch has several sequences
    polls: bool = False  # tasks wait on their inputs, and most events only say who feeds whom
    schedule: dict[str, str | int | None] = {}  # the keys that a bucket of one row ran with


class Wait(Part):
    """Where an SM was stuck."""

    task: Count
    awaited: Awaited
    event: Count
    seen: Count  # of the event's signals, or of its producers that have written


class Hang(Part):
    """A missed deadline, in the last step of its bucket."""

    kind: str
    deadline_ns: Count
    waits: Many[Wait]
    silent_sms: Many[Count]  # whose finished tasks owe a signal, or a polled result

    @property
    def stuck(self) -> list[int]:
        return [wait.task for wait in self.waits]


class Manifest(Part):
    format: str = FORMAT
    version: Annotated[int, Field(ge=1)] = VERSION
    written_by: str
    measured_on: MeasuredOn
    device: str
    tick_ns: Count
    bytes_a_second: Annotated[float, Field(ge=1)] | None  # of a streaming read
    spec: str
    sources: Many[SourceFile]  # the spec, then each file that it extends
    overrides: Many[str]
    ranks: Annotated[Positive, Field(le=limits.RANKS)] = 1  # a kind's SMs are theirs, in turn
    shared_gpu: bool = False  # or else each rank has its own
    floor_bytes: Count  # that one GPU must read in a decode step
    floor_bytes_per_token: Count  # and more for each cached token
    floor_bytes_in_window: dict[Positive, Count] = {}  # and for each that lies in such a window
    ops: Annotated[Many[Op], Field(min_length=1)]
    kinds: Annotated[Many[Kind], Field(min_length=1)]
    hang: Hang | None = None
    what_if: str = ""  # the changes that a simulation assumed
    profile: dict[str, Any] | None = None  # and its figures for the GPU

    @property
    def provenance(self) -> str:
        """Whether the trace was measured or simulated, and on what. Every view shows this."""
        device = f"{self.device} ({self.name_ranks()})" if self.ranks > 1 else self.device
        if self.measured_on == "simulated":
            return f"SIMULATED for {device}" + (f" with {self.what_if}" if self.what_if else "")
        return f"measured on {'a GPU, ' * (self.measured_on == 'gpu')}{device}"

    @property
    def gpus(self) -> int:
        return 1 if self.shared_gpu else self.ranks

    @property
    def rank_noun(self) -> str:
        """What the viewer calls each rank's group of SMs."""
        return "rank" if self.shared_gpu or self.measured_on == "cpu" else "GPU"

    def name_ranks(self) -> str:
        return f"{self.ranks} {self.rank_noun}s" + " on one card" * self.shared_gpu

    def seen_from(self, kind: Kind) -> "Manifest":
        """With that kind's ops."""
        fields: dict[str, Any] = {name: getattr(self, name) for name in Manifest.model_fields}
        fields["ops"] = kind.ops
        return Manifest.model_construct(**fields) if kind.ops else self

    @cached_property
    def folds(self) -> dict[Hashable, Op]:
        """The first op of each fold."""
        firsts: dict[Hashable, Op] = {}
        for op in self.ops:
            firsts.setdefault(op.fold_key, op)
        return firsts

    @cached_property
    def op_names(self) -> tuple[str, ...]:
        """Each once, in the order that they first run."""
        return tuple(dict.fromkeys(op.name for op in self.ops))

    @cached_property
    def has_experts(self) -> bool:
        return any(op.choices for op in self.ops)

    def read_ns(self, size_bytes: float) -> float | None:
        return size_bytes / self.bytes_a_second * 1e9 if self.bytes_a_second else None

    def floor_ns(self, context: float) -> float | None:
        """Of a step of one row."""
        size_bytes = self.floor_bytes + self.floor_bytes_per_token * context
        size_bytes += sum(b * visible(context, w) for w, b in self.floor_bytes_in_window.items())
        return self.read_ns(size_bytes)

    @property
    def title(self) -> str:
        return f"{self.spec}, {self.provenance}"

    def cite(self, place: Place) -> str:
        return f"{PurePath(self.sources[place.source].name).name}:{place.line}"

    def line_text(self, place: Place) -> str:
        return self.sources[place.source].text.split("\n")[place.line - 1].strip()


@dataclass(frozen=True, eq=False)
class Steps:
    """Those of a bucket that have times."""

    position: Array  # [steps], the sum of its chunks' positions
    rows: Array  # [steps], that held a token
    times: Array  # [steps, tasks, 4], in ns
    experts: Array = field(default_factory=empty)  # [steps, the most rows of any, choices]
    # Version 1 has none of these. The last three are [steps, tasks].
    number: Array = field(default_factory=empty)  # [steps], as in the log
    memory_bytes: Array = field(default_factory=empty)  # shared bytes count once
    streamed_bytes: Array = field(default_factory=empty)
    flops: Array = field(default_factory=empty)

    def __len__(self) -> int:
        return len(self.position)


@dataclass(frozen=True, eq=False)
class Timeline:
    """The schedule of one bucket, and the steps that it ran."""

    manifest: Manifest
    kind: Kind
    tasks: Tasks
    events: Events
    steps: Steps
    log: Log = field(default_factory=Log)
    selected: tuple[int, ...] = ()  # the steps that a user asked for, if not all

    @property
    def shown(self) -> Sequence[int]:
        return self.selected or range(len(self.steps))

    @property
    def is_logged(self) -> bool:
        """Whether the steps have their chunks, bytes and FLOPs."""
        return bool(self.steps.number.size)

    @cached_property
    def entries(self) -> list[int]:
        """Where each step is in the log."""
        return list(np.searchsorted(self.log.number, self.steps.number).tolist())

    @cached_property
    def logged_contents(self) -> list[Contents]:
        """Of each step of the log. In a round every chunk decodes, however many rows it has."""
        if self.kind.name in ROUNDS:
            return [Contents(0, 0, count) for count in self.log.chunk_count.tolist()]
        return self.log.contents

    @cached_property
    def contents(self) -> list[Contents]:
        """Of each step. In version 1 they follow from its kind."""
        if self.is_logged:
            return [self.logged_contents[entry] for entry in self.entries]
        decodes = self.kind.rows == 1 or self.kind.rows_are == "batch"
        return [
            Contents(0, 0, n) if decodes else Contents(1, n, 0) for n in self.steps.rows.tolist()
        ]

    def op_of(self, task: int) -> Op:
        return self.manifest.ops[int(self.tasks.op[task])]

    @cached_property
    def fold(self) -> Array:
        """For each task, its place among the manifest's folds."""
        numbers = {key: number for number, key in enumerate(self.manifest.folds)}
        return np.asarray(
            np.array([numbers[op.fold_key] for op in self.manifest.ops])[self.tasks.op]
        )

    @cached_property
    def colour(self) -> Array:
        """For each task, that of its op."""
        return np.asarray(np.array([op_colour(op.name) for op in self.manifest.ops])[self.tasks.op])

    @cached_property
    def is_worker(self) -> Array:
        """For each task, whether it loops over a share of its op's jobs."""
        return np.asarray(np.array([op.has_workers for op in self.manifest.ops])[self.tasks.op])

    @cached_property
    def is_plan(self) -> Array:
        """For each task, whether it is the one that reads the host's next command."""
        return np.asarray(np.array([op.core == "plan" for op in self.manifest.ops])[self.tasks.op])

    def memory_bytes(self, context: float) -> Array:
        """For each task."""
        of_unit = np.array([op.memory_bytes(context) for op in self.manifest.ops])
        return np.asarray(of_unit[self.tasks.op] * (self.tasks.last - self.tasks.first))

    def task_bytes(self, step: int) -> Array:
        """For each task, the bytes read from memory. Bytes that tasks share count once."""
        if self.is_logged:
            return np.asarray(self.steps.memory_bytes[step])
        return self.memory_bytes(int(self.steps.position[step]))

    def task_flops(self, step: int) -> Array:
        """For each task. Without a log, only matmuls inside layers count, and no expert's."""
        if self.is_logged:
            return np.asarray(self.steps.flops[step])
        return self._row_flops * int(self.steps.rows[step])

    @cached_property
    def _row_flops(self) -> Array:
        of_unit = [
            sum(2 * math.prod(w.shape) for w in op.weights if len(w.shape) == 2) / op.units
            if op.unit_bytes and op.layer is not None and not op.choices
            else 0
            for op in self.manifest.ops
        ]
        return np.asarray(np.array(of_unit)[self.tasks.op] * (self.tasks.last - self.tasks.first))

    def streamed_bytes(self, step: int, task: int) -> float:
        if self.is_logged:
            return int(self.steps.streamed_bytes[step, task])
        units = int(self.tasks.last[task] - self.tasks.first[task])
        return self.op_of(task).streamed_bytes(int(self.steps.position[step])) * units

    def live_rows(self, step: int, op: Op) -> int:
        """The rows that the op ran for."""
        if op.only_outputs and self.is_logged:
            return int(self.log.chunks_of(self.entries[step])[:, OUTPUTS].sum())
        return int(self.steps.rows[step])

    @cached_property
    def put_bytes(self) -> Array:
        """For each task, what it sends to all its peers for a row."""
        of_unit = np.array([op.put_bytes / op.units for op in self.manifest.ops])
        units = self.tasks.last - self.tasks.first
        return np.asarray(of_unit[self.tasks.op] * units * (self.tasks.ranks - 1))

    @cached_property
    def senders(self) -> Array:
        """The tasks that put."""
        return np.flatnonzero(self.put_bytes)

    @cached_property
    def twins(self) -> Array:
        """[ranks, a rank's tasks]: a column is the same task on every rank."""
        return np.argsort(self.tasks.rank, kind="stable").reshape(self.tasks.ranks, -1)

    def end_ns(self, step: int) -> int:
        """When the step ended on the slowest rank."""
        return int(self.steps.times[step, -self.tasks.ranks :, ENDED].max())

    def name_sms(self) -> str:
        sms, ranks = self.tasks.rank_sms, self.tasks.ranks
        return f"{ranks} x {sms} SMs" if ranks > 1 else f"{sms} SM{'s' * (sms > 1)}"

    def floor_ns(self, step: int) -> float | None:
        """Without a log, there is none where it depends on each row's context or experts."""
        manifest, rows_are = self.manifest, self.kind.rows_are
        if self.is_logged:
            return manifest.read_ns(int(self.log.floor_bytes[self.entries[step]]))
        if rows_are == "wide" and not manifest.has_experts:  # it has no head, and so ends early
            return manifest.read_ns(float(self.task_bytes(step).sum()) / manifest.gpus)
        varies = manifest.has_experts or (rows_are == "batch" and manifest.floor_bytes_in_window)
        has_floor = self.kind.rows == 1 or not varies
        return manifest.floor_ns(int(self.steps.position[step])) if has_floor else None

    def experts(self, step: int, op: Op) -> Array:
        """[rows that held a token, choices]: those that the op chose or ran. It may be empty."""
        if not op.choices or not self.steps.experts.size:
            return np.zeros((0, 0), np.int64)
        return self.steps.experts[step, : self.steps.rows[step], slice(*op.choices)]

    def describe(self, task: int) -> str:
        op = self.op_of(task)
        label = OpLabel(op.name, op.layer, op.unit, self.manifest.cite(op.place))
        return label.of_task(self.tasks, task)

    @property
    def hang(self) -> Hang | None:
        hang = self.manifest.hang
        return hang if hang and hang.kind == self.kind.name else None


@dataclass(frozen=True, eq=False)
class Trace:
    manifest: Manifest
    timelines: tuple[Timeline, ...]  # one for each of the manifest's kinds
    requests: Requests = field(default_factory=Requests)
