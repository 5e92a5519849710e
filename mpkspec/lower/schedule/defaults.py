"""The schedule that a spec gets where it says nothing."""

from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.program import Plan
from mpkspec.schema.tuning import Tuning

# Of weights, in the average wave of a step.
_LIGHT_BYTES, _HEAVY_BYTES = 10e6, 60e6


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
