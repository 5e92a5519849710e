"""What the tasks of a step of one row cost. It needs only the ops, so any trace will do."""

import math
from bisect import bisect

import numpy as np

from mpkspec.ir.formats import BF16, FORMATS
from mpkspec.ir.layout import TILE_BYTES, WARPS
from mpkspec.ir.values import Array
from mpkspec.trace.format import Op, Timeline
from mpkspec.trace.profile import Profile

FP8_CACHE, WIDE_HEADS = "fp8 cache", "wide heads"
WIDEST_PLAIN_HEAD = 256
_FLOAT_BYTES = 4


def tile_bytes(op: Op) -> int:
    """Of its weights: a slice for each warp."""
    return WARPS * FORMATS.get(op.format or "", BF16).slice_bytes


def extra_of(op: Op) -> str | None:
    """Its key among a profile's `extras`."""
    if not op.unit_bytes_per_token:
        return op.format
    head = max(region.columns for region in op.regions if region.mode == "history")
    if head > WIDEST_PLAIN_HEAD:
        return WIDE_HEADS
    return FP8_CACHE if op.unit_bytes_per_token <= 2 * head else None


def _unit_tiles(op: Op, context: int) -> float:
    """A recurrence's state and the parts that a merge reads count too, though no ring has them."""
    first, last = op.regions[0], op.regions[-1]
    if op.core == "recurrence":
        return first.columns * last.columns * _FLOAT_BYTES / TILE_BYTES
    if op.core == "merge":
        return first.columns / first.share * _FLOAT_BYTES / TILE_BYTES
    return math.ceil(op.streamed_bytes(context) / tile_bytes(op))


def counts(timeline: Timeline, context: int) -> Array:
    """[tasks, 3]: what each figure of a CoreCost is paid for. A task holds all that it may."""
    tasks, ops = timeline.tasks, timeline.manifest.ops
    units = tasks.last - tasks.first
    tiles = (
        np.array([_unit_tiles(op, context) if op.regions else 0 for op in ops])[tasks.op] * units
    )
    most_held = np.array([timeline.kind.register_tiles * bool(op.unit_bytes) for op in ops])
    held = np.minimum(tiles, most_held[tasks.op])
    attends = np.array([bool(op.unit_bytes_per_token) for op in ops])[tasks.op]
    turns = np.where(attends, units, 1)  # each head starts afresh
    return np.column_stack([turns, tiles - held, held])


def times_ns(timeline: Timeline, profile: Profile, context: int) -> tuple[Array, Array]:
    """Each task's work, and the part of it that follows the landing of its last tile."""
    of_ops = [
        np.add(profile.cores[op.core].figures, profile.extra(extra_of(op)).figures)
        for op in timeline.manifest.ops
    ]
    costs = np.array(of_ops)[timeline.tasks.op]
    return (costs * counts(timeline, context)).sum(axis=1), costs[:, 0] / 2 + costs[:, 1]


def routes(ops: tuple[Op, ...]) -> list[int]:
    """For each op, the route that chooses its expert, counted from 1; or else 0."""
    starts = [op.choices[0] for op in ops if op.choices and not op.runs_an_expert]
    return [op.runs_an_expert and bisect(starts, (op.choices or [0])[0]) for op in ops]
