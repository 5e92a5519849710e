"""Gathers the steps of a run, and describes the programs that ran, to make a trace."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mpkspec.ir.cost import cached_token_bytes, floor_bytes, streamed_bytes
from mpkspec.ir.formats import BF16
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.listing import Listing
from mpkspec.ir.program import FusedOp, Plan, Program
from mpkspec.ir.state import State
from mpkspec.ir.values import Array, Value
from mpkspec.schema.source import Span
from mpkspec.schema.spec import Spec
from mpkspec.trace import format as parts
from mpkspec.trace.format import BEGAN, STAMPS, MeasuredOn, Steps, Timeline, Trace
from mpkspec.trace.log import POSITION, REQUEST_EVENTS, ROWS, Log, Requests
from mpkspec.trace.work.accounting import FLOPS, MEMORY, Accountant, Work, route_of
from mpkspec.version import __version__

# Each bucket keeps its latest steps within these, so that a trace stays within the reader's limits.
_MOST_RECORDS = 1_500_000  # of tasks' times
_MOST_CHOICES = 16_000_000  # of experts, which are kept with the times
_MOST_LOGGED_NUMBERS, _MOST_LOGGED_STEPS = 3_000_000, 1 << 14
_MOST_REQUEST_EVENTS = 250_000


def _steps_logged(program: Program) -> int:
    numbers = 2 * len(program.plan.ops) + 4 * program.bucket.chunks
    return max(1, min(_MOST_LOGGED_NUMBERS // numbers, _MOST_LOGGED_STEPS))


def steps_kept(program: Program) -> int:
    """With their times."""
    choices = max(1, program.bucket.rows * program.plan.choices)
    fit = min(_MOST_RECORDS // len(program.tasks), _MOST_CHOICES // choices)
    return max(1, min(fit, _steps_logged(program)))


@dataclass(frozen=True)
class Clock:
    """Where the times come from."""

    measured_on: MeasuredOn
    device: str
    tick_ns: int
    bytes_a_second: float | None = None
    shared_gpu: bool = False


@dataclass(frozen=True)
class RecordedKernel:
    program: Program  # spread over its ranks
    listing: Listing
    ring_slots: int
    tile_rows: int
    thin_blocks: int
    input_slot_bytes: int


class _Timed(NamedTuple):
    number: int
    chunks: Array
    times: Array
    experts: Array  # [live rows, choices]


@dataclass
class _Kept:
    """Of one bucket."""

    # Each step's number and chunks. A backend may describe the kernel only when tracing stops.
    counted: deque[tuple[int, Array]] = field(
        default_factory=lambda: deque(maxlen=_MOST_LOGGED_STEPS)
    )
    timed: deque[_Timed] = field(default_factory=deque)
    host_ns: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST_LOGGED_STEPS))


def _timed_steps(timed: Sequence[_Timed], work: dict[int, Work], start_ns: int) -> Steps:
    position, rows = np.array([step.chunks[:, [POSITION, ROWS]].sum(axis=0) for step in timed]).T
    times = np.array([step.times for step in timed], np.int64)
    times[..., STAMPS] -= start_ns
    experts = np.zeros((len(timed), rows.max(), timed[0].experts.shape[1]), np.int64)
    for step, into in zip(timed, experts, strict=True):
        into[: len(step.experts)] = step.experts
    numbers = [step.number for step in timed]
    by_task = np.stack([work[number].by_task for number in numbers], axis=1)
    return Steps(position, rows, times, experts, np.array(numbers), *by_task)


def _log(kept: _Kept, chunks: dict[int, Array], work: dict[int, Work], ranks_on_a_gpu: int) -> Log:
    numbers = sorted(chunks)
    host_ns = {number: ns for (number, _), ns in zip(kept.counted, kept.host_ns, strict=False)}
    by_op = np.stack([work[number].by_op for number in numbers], axis=1)
    return Log(
        number=np.array(numbers),
        chunk_count=np.array([len(chunks[number]) for number in numbers]),
        chunks=np.concatenate([chunks[number] for number in numbers]),
        floor_bytes=ranks_on_a_gpu * np.array([work[number].floor_bytes for number in numbers]),
        op_bytes=by_op[MEMORY],
        op_flops=by_op[FLOPS],
        host_ns=np.array([host_ns.get(number, 0) for number in numbers]),
    )


class Recorder:
    def __init__(self, spec: Spec, kernels: Sequence[RecordedKernel], clock: Clock) -> None:
        """The first kernel is for one row."""
        self._spec, self._kernels = spec, dict[str, RecordedKernel]()
        self._kinds: list[parts.Kind] = []
        self._kept: dict[str, _Kept] = defaultdict(_Kept)
        self._steps_counted = 0
        self._events: deque[tuple[int, int, int, int]] = deque(maxlen=_MOST_REQUEST_EVENTS)
        self._began_ns = None if clock.measured_on == "simulated" else time.perf_counter_ns()
        self.hang: parts.Hang | None = None
        self._plan = plan = kernels[0].program.plan
        for kernel in kernels:
            self.include(kernel)
        on_a_gpu = plan.ranks if clock.shared_gpu else 1
        token_bytes = {w: on_a_gpu * n for w, n in cached_token_bytes(plan.graph.source).items()}
        self._manifest = parts.Manifest(
            written_by=f"mpkspec {__version__}",
            measured_on=clock.measured_on,
            device=clock.device,
            tick_ns=clock.tick_ns,
            bytes_a_second=clock.bytes_a_second,
            spec=spec.name,
            sources=tuple(parts.SourceFile(name=s.name, text=s.text) for s in spec.sources),
            overrides=spec.overrides,
            ranks=plan.ranks,
            shared_gpu=clock.shared_gpu,
            floor_bytes=on_a_gpu * int(floor_bytes(plan.graph.source, 0)),
            floor_bytes_per_token=token_bytes.get(None, 0),
            floor_bytes_in_window={window: n for window, n in token_bytes.items() if window},
            ops=self._ops(plan),
            kinds=tuple(self._kinds),
        )

    def includes(self, bucket: str) -> bool:
        return bucket in self._kernels

    def include(self, kernel: RecordedKernel) -> None:
        """A bucket whose steps will be added."""
        name = kernel.program.bucket.name
        self._kernels[name] = kernel
        self._kept[name].timed = deque(maxlen=steps_kept(kernel.program))
        self._kinds.append(self._kind(kernel))

    def _ops(self, plan: Plan) -> tuple[parts.Op, ...]:
        ops = []
        writers: dict[Value | State, int] = {}  # the latest of each, as a cache may have many
        for number, op in enumerate(plan.ops):
            ops.append(self._op(op, writers, plan))
            writers |= {a.target: number for a in op.core.accesses if a.mode in ("write", "append")}
        return tuple(ops)

    def _place(self, span: Span) -> parts.Place:
        source = self._spec.sources.index(span.source)
        return parts.Place(source=source, line=span.line, column=span.column)

    def _op(self, op: FusedOp, writers: dict[Value | State, int], plan: Plan) -> parts.Op:
        members = (
            parts.Member(
                name=value.name,
                op=value.op,
                size=value.size,
                place=self._place(value.origin.span),
                callers=tuple(map(self._place, value.origin.callers)),
            )
            for value in op.members
        )
        regions = (
            parts.Region(
                mode=access.mode,
                name=access.target.name,
                size=access.target.size,
                columns=access.columns,
                share=access.share,
                producer=writers[access.target] if access.mode == "read" else None,
                exchanged=isinstance(access.target, Value) and access.target.ranks > 1,
            )
            for access in op.core.accesses
        )
        tensors = (tensor for pack in op.core.packs for tensor in pack.tensors)
        cached: dict[str, Any] = {"unit_bytes_per_token": 0}
        if (stream := op.core.stream) and isinstance(stream.source, State):
            cached["unit_bytes_per_token"] = stream.unit_bytes * stream.count // PAGE_TOKENS
            cached |= {"window": stream.source.window, "splits": stream.splits}
        return parts.Op(
            name=op.name,
            core=op.core.name,
            unit=op.core.unit,
            units=op.core.units,
            layer=op.main.origin.layer,
            wave=op.wave,
            members=tuple(members),
            main=op.members.index(op.main),
            regions=tuple(regions),
            weights=tuple(parts.Weight(name=t.name, shape=t.shape) for t in tensors),
            unit_bytes=streamed_bytes(op.core, 0),
            choices=self._choices(op, plan),
            only_outputs=op.core.rows.kind == "outputs",
            format=next((p.format.name for p in op.core.packs if p.format is not BF16), None),
            **cached,
        )

    @staticmethod
    def _choices(op: FusedOp, plan: Plan) -> tuple[int, int] | None:
        """With one row a matmul runs one of a route's choices, and with many rows all of them."""
        starts, stream = plan.choice_starts, op.core.stream
        if stream and stream.expert:
            if route := route_of(plan, op.core.rows):
                return starts[route], starts[route] + op.core.rows.top
            first = starts[stream.expert.value] + stream.expert.index
            return first, first + 1
        if op.core.choices:
            return starts[op.members[-1]], starts[op.members[-1]] + op.core.choices
        return None

    def _kind(self, kernel: RecordedKernel) -> parts.Kind:
        program, listing = kernel.program, kernel.listing
        pacing = program.bucket.pacing(program.bucket.tuning, kernel.ring_slots)
        return parts.Kind(
            name=program.bucket.name,
            rows=program.bucket.rows,
            sms=program.bucket.sms,
            ring_slots=kernel.ring_slots,
            tiles_in_flight=pacing.tiles_in_flight,
            prefetch_tiles=pacing.prefetch_tiles,
            register_tiles=program.bucket.tuning.register_tiles * (program.bucket.rows == 1),
            cuda=listing.text,
            op_lines=listing.op_lines,
            line_map={line: self._place(origin.span) for line, origin in listing.origins.items()},
            ops=None if program.plan is self._plan else self._ops(program.plan),
            rows_are="next" if program.bucket.rows == 1 else "batch",
            polls=program.bucket.polls,
            schedule=program.bucket.tuning.model_dump() if program.bucket.rows == 1 else {},
        )

    def _host_ns(self) -> int:
        return 0 if self._began_ns is None else time.perf_counter_ns() - self._began_ns

    def note(self, request: int, event: str) -> None:
        """Something that happened to a request, after the steps counted so far."""
        number = REQUEST_EVENTS.index(event)
        self._events.append((request, number, self._steps_counted, self._host_ns()))

    def count_step(self, bucket: str, chunks: Array) -> None:
        """Called for every step in turn, with [chunks, (request, position, rows, outputs)]."""
        self._kept[bucket].counted.append((self._steps_counted, chunks))
        self._kept[bucket].host_ns.append(self._host_ns())
        self._steps_counted += 1

    def add(self, bucket: str, times: Array, experts: Array) -> None:
        """For the latest steps of the bucket that were counted, as many as `times` has."""
        kept = self._kept[bucket]
        latest = list(islice(reversed(kept.counted), len(times)))[::-1]
        for (number, chunks), own, chosen in zip(latest, times, experts, strict=True):
            live = chosen[: chunks[:, ROWS].sum()].astype(np.int64)
            kept.timed.append(_Timed(number, chunks, own, live))

    @property
    def has_steps(self) -> bool:
        return any(kept.timed for kept in self._kept.values())

    def _timeline(self, manifest: parts.Manifest, kind: parts.Kind, start_ns: int) -> Timeline:
        kernel, kept = self._kernels[kind.name], self._kept[kind.name]
        program, log, nothing = kernel.program, Log(), np.zeros(0, np.int64)
        steps = Steps(nothing, nothing, nothing.reshape(0, len(program.tasks), 4))
        if kept.counted:
            sizes = kernel.tile_rows, kernel.thin_blocks, kernel.input_slot_bytes
            accountant = Accountant(program, self._plan.graph.source, *sizes)
            chunks = dict(islice(reversed(kept.counted), _steps_logged(program)))
            chunks |= {step.number: step.chunks for step in kept.timed}
            experts = {step.number: step.experts for step in kept.timed}
            work = {n: accountant.work(own, experts.get(n)) for n, own in chunks.items()}
            log = _log(kept, chunks, work, manifest.ranks // manifest.gpus)
            steps = _timed_steps(kept.timed, work, start_ns) if kept.timed else steps
        return Timeline(manifest.seen_from(kind), kind, program.tasks, program.events, steps, log)

    def finish(self) -> Trace:
        firsts = (k.timed[0].times[:, BEGAN].min() for k in self._kept.values() if k.timed)
        start_ns = min(firsts, default=0)
        latest = {"hang": self.hang, "kinds": tuple(self._kinds)}
        manifest = self._manifest.model_copy(update=latest)
        timelines = tuple(self._timeline(manifest, kind, start_ns) for kind in manifest.kinds)
        events = np.array(self._events, np.int64).reshape(-1, 4)
        return Trace(manifest, timelines, Requests(*events.T))
