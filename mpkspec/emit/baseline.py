"""Builds a one-row step as a launch for each wave of ops, around cuda/tools/baseline.cuh."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from mpkspec.emit.kernel import Kernel
from mpkspec.emit.nvrtc import compile_cubins
from mpkspec.emit.resources import LEAST_RING_SLOTS
from mpkspec.emit.source import Frame, KernelSource, TaskKind, emit_source
from mpkspec.errors import InputError
from mpkspec.ir.bucket import Bucket
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.program import Events, Program
from mpkspec.ir.records import STEP_EVENT

_BLOCKS_AN_SM = 2
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block
_OWN_BYTES = 128  # which the header takes beside `control`, with the padding behind it


@dataclass(frozen=True)
class PerOpKernels(Kernel):
    """Its program has a queue for each wave and SM."""

    launches: tuple[str, ...]  # the entry point of each wave


def require_dependent_launch(gpu: Gpu) -> None:
    if int(re.sub(r"\D", "", gpu.arch)) < 90:
        raise InputError(
            "the baseline needs programmatic dependent launch, which came with sm_90; "
            f"{gpu.name} is {gpu.arch}"
        )


def as_launches(bucket: Bucket) -> Bucket:
    """Launches order the tasks, and two blocks on an SM have no registers to spare."""
    return replace(bucket, tuning=bucket.tuning.but(handoff="counters", register_tiles=0))


def _queued_by_wave(program: Program) -> Program:
    """The same tasks on the same SMs. Launches order them, so only the step's event is left."""
    tasks, sms = program.tasks, program.bucket.sms
    waves = np.unique([op.wave for op in program.plan.ops], return_inverse=True)[1]
    block = waves[tasks.op] * sms + tasks.sm
    queue = np.argsort(block, kind="stable")
    queue_start = np.searchsorted(block[queue], np.arange((waves[-1] + 1) * sms + 1))
    last, step = np.array([len(tasks) - 1]), np.array([STEP_EVENT])
    return replace(
        program,
        tasks=replace(tasks, queue=queue, queue_start=queue_start),
        events=Events(np.full(len(tasks), STEP_EVENT), np.array([1]), last, step),
        choice_events=dict.fromkeys(program.choice_events, STEP_EVENT),
    )


def _entry_point(name: str, follows: str, kinds: dict[int, str], threads: int) -> list[str]:
    *others, last = kinds
    return [
        "",
        f'extern "C" __global__ void __launch_bounds__({threads}, {_BLOCKS_AN_SM})',
        f"{name}(u32 queues) {{",
        f"  run_wave<{follows}>(queues, [](Worker& worker) INLINED {{",
        *(f"    if (worker.task().kind == {k}) return {kinds[k]}::run(worker);" for k in others),
        f"    {kinds[last]}::run(worker);",
        "  });",
        "}",
    ]


@dataclass(frozen=True, kw_only=True)
class _Waves(Frame):
    """Waves with the same kinds of task, as in each layer, share an entry point."""

    program: Program
    header: str = "tools/baseline.cuh"
    launches: list[str] = field(default_factory=list)  # filled in as the source is written

    def entry_points(self, name: str, kind_of_op: list[TaskKind], threads: int) -> list[str]:
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kind_of_op))}
        names: dict[tuple[str, ...], str] = {}
        lines, follows, ops = [], "FOLLOWS_STEP", self.program.plan.ops
        for wave in self.program.plan.waves:
            kinds = dict(sorted((numbers[kind_of_op[op]], kind_of_op[op].namespace) for op in wave))
            if (key := (follows, *kinds.values())) not in names:
                names[key] = f"wave_{len(names)}_{key[1].removeprefix('task_')}"
                lines += _entry_point(names[key], follows, kinds, threads)
            self.launches.append(names[key])
            follows = "FOLLOWS_ROUTE" if any(ops[op].core.choices for op in wave) else "FOLLOWS_OP"
        return [*lines, ""]


def emit_per_op(program: Program, gpu: Gpu) -> tuple[Program, KernelSource, tuple[str, ...]]:
    """The source takes the name of the first wave's entry point."""
    require_dependent_launch(gpu)
    frame = _Waves(program=_queued_by_wave(program))
    share_bytes = (gpu.shared_bytes + _RESERVED_BYTES) // _BLOCKS_AN_SM - _RESERVED_BYTES
    half_an_sm = replace(gpu, shared_bytes=share_bytes - _OWN_BYTES)
    source = emit_source(frame.program, half_an_sm, frame)
    if source.resources.ring_slots < LEAST_RING_SLOTS:
        raise InputError(
            f"the baseline needs {_BLOCKS_AN_SM} blocks on an SM to overlap its launches, "
            f"and {gpu.name} has too little shared memory for that with this spec"
        )
    return frame.program, replace(source, name=frame.launches[0]), tuple(frame.launches)


def build_per_op(program: Program, gpu: Gpu) -> PerOpKernels:
    program, source, launches = emit_per_op(program, gpu)
    (cubin,) = compile_cubins([source.listing.text], gpu.arch)
    return PerOpKernels(program, source, cubin, launches)
