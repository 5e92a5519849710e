"""Builds a one-row step as a launch for each wave of ops. The device side is cuda/per_op.cuh."""

import re
from dataclasses import dataclass, replace

import numpy as np

from mpkspec.emit.nvrtc import Cubin, compile_cubin
from mpkspec.emit.source import KernelSource, emit_source, least_ring_slots
from mpkspec.errors import InputError
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.program import Events, Program, StepKind
from mpkspec.ir.records import STEP_EVENT

_BLOCKS_AN_SM = 2
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block


@dataclass(frozen=True)
class PerOpKernels:
    program: Program  # with a queue for each wave and SM
    source: KernelSource
    cubin: Cubin
    launches: tuple[str, ...]  # the entry point of each wave


def require_dependent_launch(gpu: Gpu) -> None:
    if int(re.sub(r"\D", "", gpu.arch)) < 90:
        raise InputError(
            "the baseline needs programmatic dependent launch, which came with sm_90; "
            f"{gpu.name} is {gpu.arch}"
        )


def as_launches(kind: StepKind) -> StepKind:
    """Launches order the tasks, and two blocks on an SM have no registers to spare."""
    return replace(kind, tuning=kind.tuning.but(handoff="counters", register_tiles=0))


def _queued_by_wave(program: Program) -> Program:
    """The same tasks on the same SMs. Launches order them, so only the step's event is left."""
    tasks, sms = program.tasks, program.kind.sms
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


def emit_per_op(program: Program, gpu: Gpu) -> tuple[Program, KernelSource, tuple[str, ...]]:
    """Waves with the same kinds of task, as in each layer, share an entry point."""
    require_dependent_launch(gpu)
    program, ops = _queued_by_wave(program), program.plan.ops
    launches: list[str] = []

    def entry_points(kind_of_op: list[str], threads: int) -> list[str]:
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kind_of_op))}
        names: dict[tuple[str, ...], str] = {}
        lines, follows = [], "FOLLOWS_STEP"
        for wave in program.plan.waves:
            kinds = dict(sorted((numbers[kind_of_op[op]], kind_of_op[op]) for op in wave))
            if (key := (follows, *kinds.values())) not in names:
                names[key] = f"wave_{len(names)}_{key[1].removeprefix('task_')}"
                lines += _entry_point(names[key], follows, kinds, threads)
            launches.append(names[key])
            follows = "FOLLOWS_ROUTE" if any(ops[op].core.choices for op in wave) else "FOLLOWS_OP"
        return [*lines, ""]

    share_bytes = (gpu.shared_bytes + _RESERVED_BYTES) // _BLOCKS_AN_SM - _RESERVED_BYTES
    source = emit_source(program, replace(gpu, shared_bytes=share_bytes), entry_points)
    if source.ring_slots < least_ring_slots(program.kind, gpu):
        raise InputError(
            f"the baseline needs {_BLOCKS_AN_SM} blocks on an SM to overlap its launches, "
            f"and {gpu.name} has too little shared memory for that with this spec"
        )
    return program, source, tuple(launches)


def build_per_op(program: Program, gpu: Gpu) -> PerOpKernels:
    program, source, launches = emit_per_op(program, gpu)
    return PerOpKernels(program, source, compile_cubin(source.listing.text, gpu.arch), launches)
