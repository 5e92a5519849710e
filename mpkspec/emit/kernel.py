"""Builds everything that a GPU needs to run a program."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from mpkspec.emit.nvrtc import Cubin, start_compile
from mpkspec.emit.resources import LEAST_RING_SLOTS
from mpkspec.emit.source import KernelSource, emit_source
from mpkspec.errors import InputError
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.program import Program


@dataclass(frozen=True)
class Kernel:
    program: Program
    source: KernelSource
    cubin: Cubin


def _source_that_fits(program: Program, gpu: Gpu) -> KernelSource:
    source, bucket = emit_source(program, gpu), program.bucket
    if source.resources.ring_slots < LEAST_RING_SLOTS:
        op = max(program.plan.ops, key=lambda op: op.core.scratch_bytes(bucket.rows))
        scratch_bytes = op.core.scratch_bytes(bucket.rows)
        raise InputError(
            f"the {bucket.name} step does not fit in the {gpu.shared_bytes // 1024} KiB of shared "
            f"memory that {gpu.name} gives a block: `{op.name}` ({op.main.origin.span}) needs "
            f"{scratch_bytes // 1024} KiB, and the rings at least "
            f"{source.resources.least_ring_bytes // 1024} KiB"
        )
    return source


@dataclass(frozen=True)
class StartedKernel:
    """One that compiles while its caller does something else."""

    program: Program
    source: KernelSource
    cubin: Future[Cubin]

    def finish(self) -> Kernel:
        return Kernel(self.program, self.source, self.cubin.result())


def start_kernel(program: Program, gpu: Gpu) -> StartedKernel:
    source = _source_that_fits(program, gpu)
    return StartedKernel(program, source, start_compile(source.listing.text, gpu.arch))


def build_kernels(programs: Iterable[Program], gpu: Gpu) -> list[Kernel]:
    """Side by side."""
    started = [start_kernel(program, gpu) for program in programs]
    return [kernel.finish() for kernel in started]
