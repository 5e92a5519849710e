"""A kernel as a trace holds it."""

from mpkspec.emit.source import KernelSource
from mpkspec.ir.program import Program
from mpkspec.ir.spread import spread
from mpkspec.trace.record import RecordedKernel


def describe_kernel(program: Program, source: KernelSource) -> RecordedKernel:
    return RecordedKernel(spread(program), source.listing, source.resources.ring_slots)
