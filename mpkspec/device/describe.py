"""A kernel as a trace holds it."""

from mpkspec.emit.source import KernelSource
from mpkspec.ir.program import Program
from mpkspec.ir.spread import spread
from mpkspec.trace.record import RecordedKernel


def describe_kernel(program: Program, source: KernelSource) -> RecordedKernel:
    own = source.resources
    sizes = own.ring_slots, own.tile_rows, own.thin_blocks, own.input_slot_bytes
    return RecordedKernel(spread(program), source.listing, *sizes)
