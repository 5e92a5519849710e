"""Writes a program's kernel: constants, records, a function for each kind of task, and a switch."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from mpkspec.emit import resources
from mpkspec.emit.prelude import layout_constants, prelude
from mpkspec.ir import layout, records
from mpkspec.ir.cores.base import DeviceBody
from mpkspec.ir.cores.paged_attention import PagedAttention
from mpkspec.ir.expr_cuda import Line, Operand, TaskPrinter, identifier
from mpkspec.ir.formats import FORMATS
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.listing import Listing
from mpkspec.ir.program import FusedOp, Plan, Program
from mpkspec.ir.values import Value


class TaskKind(NamedTuple):
    namespace: str
    driver: str  # see DeviceBody


@dataclass(frozen=True)
class Frame:
    """What surrounds the kinds of task: by default, the persistent kernel."""

    before_headers: tuple[str, ...] = ()
    header: str = "kernel/megakernel.cuh"

    def entry_points(self, name: str, kind_of_op: list[TaskKind], threads: int) -> list[str]:
        return [
            "",
            "INLINE void run_task(Worker& worker) {",
            *_switch(list(dict.fromkeys(kind_of_op))),
            "}",
            "",
            f'extern "C" __global__ void __launch_bounds__({threads}, 1)',
            f"{name}(const __grid_constant__ Launches launches) {{ megakernel(launches); }}",
            "",
        ]


@dataclass(frozen=True)
class KernelSource:
    name: str  # of the entry point
    listing: Listing
    kind_of_op: tuple[int, ...]
    operands_of_op: tuple[tuple[Operand, ...], ...]
    task: records.Record
    resources: resources.Resources


class _TaskKinds(NamedTuple):
    bodies: list[tuple[FusedOp, DeviceBody]]  # each with the first op that has it
    kind_of_op: tuple[int, ...]
    operands_of_op: tuple[tuple[Operand, ...], ...]


@cache
def _cited_name(path: str) -> str:
    """Safe inside a comment, whatever the file is called."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", PurePath(path).name)


def _with_citation(line: Line) -> str:
    if line.origin is None:
        return line.text
    return f"{line.text}  // {_cited_name(line.origin.span.source.name)}:{line.origin.span.line}"


def _task_kind(op: FusedOp, body: DeviceBody) -> list[Line]:
    takes = "Worker& worker, Use use" if body.driver else "Worker& worker"
    shape = ", ".join(f"{name} = {number}" for name, number in body.shape.items())
    members = ", ".join(f"{identifier(value.name)} ({value.op})" for value in op.members)
    *lines, call = body.lines
    return [
        Line(f"// Computes {members}."),
        *[Line(f"struct Shape {{ static constexpr int {shape}; }};")] * bool(shape),
        *[Line("template <class Use>")] * bool(body.driver),
        Line(f"INLINE void run({takes}) {{"),
        *(Line(f"  {line.text}", line.origin) for line in lines),
        Line(f"  {call.text}", op.main.origin),
        Line("}"),
    ]


def support_source() -> str:
    """The kernels that pack weights and measure the card."""
    own = dict.fromkeys(filter(None, (format.packing_header for format in FORMATS.values())))
    includes = (f'#include "{name}"' for name in ("formats/pack.cuh", *own, "tools/measure.cuh"))
    return "\n".join([*layout_constants(), *includes, ""])


def _switch(kinds: list[TaskKind]) -> list[str]:
    """The kinds that share a driver share one copy of its code, which calls back for the rest."""
    lines = ["  switch (worker.task().kind) {"]
    for driver in dict.fromkeys(kind.driver for kind in kinds):
        own = {n: kind.namespace for n, kind in enumerate(kinds) if kind.driver == driver}
        if not driver:
            lines += [f"    case {n}: return {name}::run(worker);" for n, name in own.items()]
            continue
        lines += [
            f"    {' '.join(f'case {n}:' for n in own)}",
            f"      return {driver}(worker, [&](auto use) INLINED {{",
            "        switch (worker.task().kind) {",
            *(f"          case {n}: return {name}::run(worker, use);" for n, name in own.items()),
            "          default: __builtin_unreachable();",
            "        }",
            "      });",
        ]
    return [*lines, "    default: __builtin_unreachable();", "  }"]


def first_arrivals(plan: Plan) -> tuple[dict[Value, int], int]:
    """Where each attention's counters of split contexts begin, and how many there are."""
    firsts, total = {}, 0
    for core in (op.core for op in plan.ops if isinstance(op.core, PagedAttention)):
        firsts[core.parts] = total
        total += core.decode_parts * core.attention.heads // core.attention.bundle
    return firsts, total


def _task_kinds(program: Program, gpu: Gpu) -> _TaskKinds:
    """Ops whose code comes out the same, as in each layer, share one kind of task."""
    plan, bucket, tasks = program.plan, program.bucket, program.tasks
    most_units = np.zeros(len(plan.ops), np.int64)
    np.maximum.at(most_units, tasks.op, tasks.last - tasks.first)
    numbers: dict[tuple[str, ...], int] = {}
    bodies: list[tuple[FusedOp, DeviceBody]] = []
    kind_of_op, operands, arrivals = [], [], first_arrivals(plan)[0]
    kv_tile_bytes = resources.input_slot_bytes(program, gpu)
    for op, units in zip(plan.ops, most_units.tolist(), strict=True):
        printer = TaskPrinter(
            rows=bucket.rows,
            buffers=plan.buffers,
            choice_starts=plan.choice_starts,
            state_places=plan.state_places,
            first_blocks=plan.first_blocks,
            first_arrivals=arrivals,
            kv_tile_bytes=kv_tile_bytes,
            polls=bucket.polls,
            register_tiles=bucket.tuning.register_tiles,
            registers=resources.worker_registers(program, gpu),
            most_units=units,
        )
        body = op.core.cuda(printer)
        code = (body.driver, *map(_with_citation, _task_kind(op, body)))
        kind_of_op.append(numbers.setdefault(code, len(bodies)))
        operands.append(tuple(printer.operands))
        if kind_of_op[-1] == len(bodies):
            bodies.append((op, body))
    return _TaskKinds(bodies, tuple(kind_of_op), tuple(operands))


def emit_source(program: Program, gpu: Gpu, frame: Frame | None = None) -> KernelSource:
    bucket, frame = program.bucket, frame or Frame()
    kinds, kind_of_op, operands = _task_kinds(program, gpu)
    signals = int(np.bincount(program.counted.signal_task).max())
    task = records.task_record(layout.round_up(signals, 8), max(map(len, operands)))
    streams = (op.core.stream for op, _ in kinds)
    slot_bytes = max([layout.TILE_BYTES, *(stream.tile_bytes for stream in streams if stream)])
    scratch_bytes = max(op.core.scratch_bytes(bucket.rows) for op, _ in kinds)
    cluster, task_bytes = max(op.core.cluster for op in program.plan.ops), task.dtype.itemsize
    shares = resources.divide_sm(program, gpu, cluster, task_bytes, slot_bytes, scratch_bytes)

    loaders = "kernel/one_row_loader.cuh" if bucket.rows == 1 else "kernel/job_loaders.cuh"
    headers = (loaders, frame.header, *sorted({h for _, body in kinds for h in body.headers}))
    opening = [*prelude(program, gpu, task, shares), *frame.before_headers]
    lines = [Line(text) for text in (*opening, *(f'#include "{name}"' for name in headers))]
    named, ranges, taken = [], [], Counter[str]()
    for op, body in kinds:
        stem, own = identifier(op.name), _task_kind(op, body)
        named.append(TaskKind(f"task_{stem}_{taken[stem]}", body.driver))
        taken[stem] += 1
        lines += [Line(""), Line(f"namespace {named[-1].namespace} {{"), *own, Line("}")]
        ranges.append((len(lines) - len(own) - 1, len(lines)))
    name = f"mpk_{bucket.name}"
    lines += map(Line, frame.entry_points(name, [named[n] for n in kind_of_op], shares.threads))
    listing = Listing(
        "\n".join(map(_with_citation, lines)),
        tuple(ranges[number] for number in kind_of_op),
        {number: line.origin for number, line in enumerate(lines, 1) if line.origin},
    )
    return KernelSource(name, listing, kind_of_op, operands, task, shares)
