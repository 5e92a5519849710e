"""The schedule that a spec gets where it says nothing."""

from collections import Counter

from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.layout import THIN_ROWS
from mpkspec.ir.program import Plan
from mpkspec.schema.tuning import Tuning

# Of weights, in the average wave of a step.
_LIGHT_BYTES, _HEAVY_BYTES = 10e6, 60e6


def has_light_weights(plan: Plan) -> bool:
    """Whether most weights outside the experts have at most 8 bits.

    Much of what an SM loads for a matmul of many rows is then its input.
    """
    cores = (op.core for op in plan.ops if isinstance(op.core, Matmul) and not op.core.expert)
    by_bits = Counter[bool]()
    for pack in (core.pack for core in cores):
        by_bits[pack.format.bits <= 8] += pack.blocks * pack.padded_k
    return by_bits[True] > by_bits[False]


def most_thin_rows(plan: Plan) -> int:
    """For which a thin matmul is the faster. Each of its jobs loads the whole input from L2."""
    return THIN_ROWS // 2 if has_light_weights(plan) else THIN_ROWS


def default_tuning(plan: Plan) -> Tuning:
    """Light waves are bound by hand-offs, which deep queues and prefetches delay.

    Heavy ones are bound by memory. Tiles in registers shorten a task, but lengthen its code:
    for quantised weights, by more than they gain. A wave that is light only because ranks divide
    it still prefetches, to keep memory busy through their exchanges.
    """
    wave_bytes = floor_bytes(plan.graph.source, 0) / (plan.ops[-1].wave + 1)
    is_light = wave_bytes < _LIGHT_BYTES
    gains = all(pack.format.gains_from_register_tiles for pack in plan.weight_offsets)
    return Tuning(
        tiles_in_flight=2 if is_light else 3 if wave_bytes < _HEAVY_BYTES else 4,
        prefetch_tiles=0 if wave_bytes * plan.ranks < _LIGHT_BYTES else 16,
        register_tiles=6 if is_light and gains else 0,
    )
