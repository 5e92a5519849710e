"""Gathers the steps of a run, and describes the programs that ran, to make a trace."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpkspec.ir.cost import cached_token_bytes, floor_bytes, streamed_bytes
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.listing import Listing
from mpkspec.ir.program import FusedOp, Plan, Program
from mpkspec.ir.state import State
from mpkspec.ir.values import Array, Value
from mpkspec.schema.source import Span
from mpkspec.schema.spec import Spec
from mpkspec.trace import format as parts
from mpkspec.trace.format import BEGAN, STAMPS, MeasuredOn, Steps, Timeline, Trace
from mpkspec.version import __version__

_MOST_RECORDS = 1_500_000  # of one kind of step; the latest are kept


def steps_kept(program: Program) -> int:
    return max(1, _MOST_RECORDS // len(program.tasks))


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


class Recorder:
    def __init__(self, spec: Spec, kernels: Sequence[RecordedKernel], clock: Clock) -> None:
        self._spec, self._programs = spec, list[Program]()
        self._steps: dict[str, deque[tuple[int, int, Array, Array]]] = {}
        self._kinds: list[parts.Kind] = []
        self._chunks: dict[str, list[Array]] = {}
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
        return bucket in self._steps

    def include(self, kernel: RecordedKernel) -> None:
        """A kind of step whose steps will be added."""
        self._steps[kernel.program.bucket.name] = deque(maxlen=steps_kept(kernel.program))
        self._programs.append(kernel.program)
        self._kinds.append(self._kind(kernel))

    def _ops(self, plan: Plan, sequences: int = 1) -> tuple[parts.Op, ...]:
        writers = {
            access.target: number
            for number, op in enumerate(plan.ops)
            for access in op.core.accesses
            if access.mode in ("write", "append")
        }
        return tuple(self._op(op, writers, sequences) for op in plan.ops)

    def _place(self, span: Span) -> parts.Place:
        source = self._spec.sources.index(span.source)
        return parts.Place(source=source, line=span.line, column=span.column)

    def _op(self, op: FusedOp, writers: dict[Value | State, int], sequences: int) -> parts.Op:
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
            window = stream.source.window and (stream.source.window - 1) * sequences + 1
            cached |= {"window": window, "splits": stream.splits}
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
            choices=self._choices(op),
            **cached,
        )

    def _choices(self, op: FusedOp) -> tuple[int, int] | None:
        starts, stream = self._plan.choice_starts, op.core.stream
        if stream and stream.expert and not stream.input:
            route, first = stream.expert.value, starts[stream.expert.value]
            return first + stream.expert.index, first + stream.expert.index + 1
        if op.core.choices:
            return starts[op.members[-1]], starts[op.members[-1]] + op.core.choices
        return None

    def _kind(self, kernel: RecordedKernel) -> parts.Kind:
        program, listing = kernel.program, kernel.listing
        sequences = 1
        return parts.Kind(
            name=program.bucket.name,
            rows=program.bucket.rows,
            sms=program.bucket.sms,
            ring_slots=kernel.ring_slots,
            tiles_in_flight=program.bucket.tiles_in_flight(
                program.bucket.tuning.tiles_in_flight, kernel.ring_slots
            ),
            prefetch_tiles=program.bucket.tuning.prefetch_tiles,
            register_tiles=program.bucket.tuning.register_tiles * (program.bucket.rows == 1),
            cuda=listing.text,
            op_lines=listing.op_lines,
            line_map={line: self._place(origin.span) for line, origin in listing.origins.items()},
            ops=None if program.plan is self._plan else self._ops(program.plan, sequences),
            rows_are="next" if program.bucket.rows == 1 else "batch",
            polls=program.bucket.polls,
        )

    def note(self, request: int, event: str) -> None:
        """Something that happened to a request, after the steps counted so far."""

    def count_step(self, bucket: str, chunks: Array) -> None:
        """Called for every step in turn, with [chunks, (request, position, rows, outputs)]."""
        self._chunks.setdefault(bucket, []).append(chunks)

    def add(self, bucket: str, times: Array, experts: Array) -> None:
        """For the latest steps of the bucket that were counted, as many as `times` has."""
        counted = self._chunks.pop(bucket, [])
        for chunks, own, chosen in zip(
            counted[len(counted) - len(times) :], times, experts, strict=True
        ):
            self._steps[bucket].append((chunks[:, 1].sum(), chunks[:, 2].sum(), own, chosen))

    @property
    def has_steps(self) -> bool:
        return any(self._steps.values())

    def finish(self) -> Trace:
        firsts = (kept[0][2][:, BEGAN].min() for kept in self._steps.values() if kept)
        start_ns = min(firsts, default=0)
        latest = {"hang": self.hang, "kinds": tuple(self._kinds)}
        manifest, timelines = self._manifest.model_copy(update=latest), []
        for kind, program in zip(manifest.kinds, self._programs, strict=True):
            kept = self._steps[kind.name]
            columns = (np.array([step[i] for step in kept], np.int64) for i in range(4))
            position, rows, times, experts = columns
            times = times.reshape(len(kept), len(program.tasks), 4)
            times[..., STAMPS] -= start_ns
            steps = Steps(position, rows, times, experts)
            own = manifest.seen_from(kind)
            timelines.append(Timeline(own, kind, program.tasks, program.events, steps))
        return Trace(manifest, tuple(timelines))
