"""Builds everything that a GPU needs to run a program."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from mpkspec.emit.nvrtc import Cubin, compile_cubin
from mpkspec.emit.source import KernelSource, emit_source
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.program import Program


@dataclass(frozen=True)
class Kernel:
    program: Program
    source: KernelSource
    cubin: Cubin


def build_kernels(programs: Iterable[Program], gpu: Gpu) -> list[Kernel]:
    sources = [(program, emit_source(program, gpu)) for program in programs]
    with ThreadPoolExecutor() as pool:
        cubins = pool.map(lambda pair: compile_cubin(pair[1].listing.text, gpu.arch), sources)
        return [Kernel(*pair, cubin) for pair, cubin in zip(sources, cubins, strict=True)]
