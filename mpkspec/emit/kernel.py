"""Builds everything that a GPU needs to run a program."""

from collections.abc import Iterable
from dataclasses import dataclass

from mpkspec.emit.nvrtc import Cubin, compile_cubins
from mpkspec.emit.source import KernelSource, emit_source
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.program import Program


@dataclass(frozen=True)
class Kernel:
    program: Program
    source: KernelSource
    cubin: Cubin


def build_kernels(programs: Iterable[Program], gpu: Gpu) -> list[Kernel]:
    emitted = [(program, emit_source(program, gpu)) for program in programs]
    cubins = compile_cubins((source.listing.text for _, source in emitted), gpu.arch)
    return [Kernel(*pair, cubin) for pair, cubin in zip(emitted, cubins, strict=True)]
