"""What the tasks of a step of many rows cost: a sum over things that are counted for each.

The bytes and FLOPs are those that the trace has for the step. Jobs are dealt as on the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np

from mpkspec.ir.formats import BF16, FORMATS
from mpkspec.ir.layout import (
    BF16_BYTES,
    BLOCK_ROWS,
    CLUSTER_SMS,
    MEMORY_BOUND_ROWS,
    MOST_RUN_ROWS,
    PREFILL_QUERIES,
    STRIP_K,
    THIN_BLOCKS,
    THIN_ROWS,
    TILE_BYTES,
    WARPS,
    ceil_div,
    worth_a_cluster,
)
from mpkspec.ir.values import Array
from mpkspec.trace.format import Op, Timeline
from mpkspec.trace.log import POSITION, ROWS
from mpkspec.trace.profile import Profile
from mpkspec.trace.simulation.one_row import WIDEST_PLAIN_HEAD
from mpkspec.trace.work import dealing

Counts = dict[str, Array | float]  # by what is counted; for each of an op's tasks, or for all alike

# For a class that the profile has no costs of: the most similar, or else the usual one.
_SIMILAR_CLASSES = {
    "narrow matmul": "matmul",
    "matmul": "narrow matmul",
    "commit of a recurrence": "recurrence",
    "commit of a convolution": "convolution",
}
USUAL_CLASS = "rowwise"
_MOST_TILE_ROWS = 256
_LEAST_ITEM_COLUMNS = 512
_FINISHING = ("jobs", "outputs", "combined outputs", "sums", "summed rows")  # after the last tile


@dataclass(frozen=True)
class Counted:
    """One op's tasks."""

    tasks: slice
    cost_class: str
    counts: Counts


@lru_cache(maxsize=512)
def _jobs(shape: dealing.MatmulShape, rows: tuple[int, ...], of_pairs: bool) -> dict[str, Array]:
    """For each worker."""
    jobs = dealing.matmul_jobs(shape, np.array(rows), of_pairs)
    is_part = jobs.strips < shape.strips
    grain = 8 if shape.thin_blocks else 16  # the rows that an mma or the smallest wgmma takes
    of_jobs = {
        "jobs": np.ones(len(jobs.rows)),
        "tiles": jobs.blocks * jobs.slices / WARPS,
        "weight strips": jobs.blocks * jobs.strips / WARPS,
        "strips": jobs.strips,
        "row strips": (jobs.rows + -jobs.rows % grain) * jobs.strips / 128,
        "outputs": jobs.rows * jobs.blocks * jobs.strips / shape.strips / 128,
        "sums": is_part,
        "summed rows": is_part * jobs.rows / 128,
    }
    return {name: np.bincount(jobs.worker, own, shape.workers) for name, own in of_jobs.items()}


class StepCounter:
    def __init__(self, timeline: Timeline, step: int, profile: Profile) -> None:
        self.timeline, self.step, self.profile = timeline, step, profile
        self.chunks = timeline.log.chunks_of(timeline.entries[step])
        self.decodes = self.chunks[:, ROWS] == 1

    def _matmul_shape(self, op: Op, is_thin: bool) -> dealing.MatmulShape | None:
        """None for a matrix that the trace does not describe."""
        if not (matrices := [weight.shape for weight in op.weights if len(weight.shape) > 1]):
            return None
        depth, rows = matrices[-1][-1], self.timeline.kind.rows
        format = FORMATS.get(op.format or "", BF16)
        block_bytes = ceil_div(depth, format.slice_k) * format.slice_bytes
        blocks = max(1, round(op.unit_bytes * op.units / block_bytes))
        if op.choices:  # its bytes are those of many experts
            blocks = ceil_div(sum(own[-2] for own in matrices), BLOCK_ROWS)
        pairs_up = not (ceil_div(blocks, WARPS) % CLUSTER_SMS or op.units % CLUSTER_SMS)
        pairs_up &= worth_a_cluster(rows, bool(op.choices))
        return dealing.MatmulShape(
            workers=op.units,
            blocks=blocks,
            strips=ceil_div(depth, STRIP_K),
            slice_strips=format.slice_k // STRIP_K,
            tile_rows=min(rows, _MOST_TILE_ROWS),
            thin_blocks=THIN_BLOCKS * is_thin,
            cluster=CLUSTER_SMS if pairs_up else 1,
        )

    def _producers(self, op: Op) -> list[Op | None]:
        ops = self.timeline.manifest.ops
        return [None if region.producer is None else ops[region.producer] for region in op.regions]

    def _matmul(self, op: Op, own: slice, top: int) -> tuple[str, Counts]:
        timeline, step = self.timeline, self.step
        is_thin = timeline.kind.rows == THIN_ROWS and not op.choices
        cost_class = "thin matmul" if is_thin else "matmul"
        if timeline.kind.rows > MEMORY_BOUND_ROWS:
            cost_class = "prefill matmul"
        rows = np.bincount(timeline.experts(step, op).ravel())
        rows = rows[rows > 0] if rows.size else np.array([timeline.live_rows(step, op)])
        if not rows.sum() or not (shape := self._matmul_shape(op, is_thin)):
            return cost_class, {}
        if cost_class == "matmul" and rows.max() <= MOST_RUN_ROWS:  # see cuda/matmul/gemm_loops.cuh
            cost_class = "narrow matmul"
        of_workers = _jobs(shape, tuple(rows.tolist()), bool(op.choices))
        jobs = {name: each[timeline.tasks.first[own]] for name, each in of_workers.items()}
        counts: Counts = {"busy": jobs["jobs"] > 0, **jobs}
        counts["decoding µs"] = jobs["tiles"] * self.profile.extra(op.format).tile_ns / 1e3
        if not op.choices and any(p and p.runs_an_expert for p in self._producers(op)):
            counts["combined outputs"] = jobs["outputs"] * top
        if is_thin:  # its warps multiply only the blocks that a job has
            counts["weight rows"] = jobs["weight strips"] * ceil_div(int(rows[0]), 8)
        return cost_class, counts

    def _attention(self, op: Op, own: slice) -> Counts:
        """The trace has each worker's bytes and FLOPs. Its jobs are taken to be the mean's."""
        steps, (position, rows) = self.timeline.steps, self.chunks[:, [POSITION, ROWS]].T
        *_, cache, parts, output = (region.size for region in op.regions)
        heads = max(1, parts - output)  # a part has one more number for each
        dim, kv_heads = output / heads, max(1, cache * heads // output)
        tiles = steps.streamed_bytes[self.step, own] / TILE_BYTES
        busy, ranks = tiles > 0, self.timeline.tasks.ranks
        of_busy = busy * ranks / max(1, busy.sum())

        seen = np.minimum(position + rows, op.window or np.inf)
        decoding_bytes = seen[self.decodes].sum() * op.unit_bytes_per_token * ranks
        share = min(1, decoding_bytes / TILE_BYTES / max(1, tiles.sum()))
        share = 1 if self.decodes.all() else share
        jobs = np.maximum(of_busy * self.decodes.sum() * kv_heads, busy * self.decodes.all())
        queries = rows[~self.decodes] * heads / kv_heads
        prompt_mflop = steps.flops[self.step, own] / 1e6 * (not self.decodes.all())
        return {
            "busy": busy,
            "decoding jobs": jobs,
            "decoding job columns": jobs * output / kv_heads / 1e3,
            "decoding tiles": tiles * share,
            "decoding tokens": tiles * share * TILE_BYTES * kv_heads / op.unit_bytes_per_token,
            "prompt jobs": of_busy * np.ceil(queries / PREFILL_QUERIES).sum() * kv_heads,
            "prompt columns": of_busy * rows[~self.decodes].sum() * output / 1e3,
            "prompt tiles": tiles * (1 - share),
            "prompt MFLOP": prompt_mflop,
            "prompt scores": prompt_mflop / dim,
            "fp8 tiles": tiles * (op.unit_bytes_per_token <= 2 * cache),
            "wide tiles": tiles * share * (dim > WIDEST_PLAIN_HEAD),
            "wide prompt tiles": tiles * (1 - share) * (dim > WIDEST_PLAIN_HEAD),
        }

    def _recurrence(self, own: slice) -> Counts:
        steps, rows = self.timeline.steps, self.chunks[:, ROWS]
        prompt_share = rows[~self.decodes].sum() / rows.sum()
        return {
            "state tiles": steps.memory_bytes[self.step, own] / TILE_BYTES,
            "prompt MFLOP": steps.flops[self.step, own] / 1e6 * prompt_share,
        }

    def _by_columns(self, op: Op, own: slice, top: int) -> Counts:
        """Workers take items in turn, each a row or a part of one."""
        rows, producers = self.timeline.live_rows(self.step, op), self._producers(op)
        of_experts = [bool(producer and producer.runs_an_expert) for producer in producers]
        regions = zip(op.regions, of_experts, strict=True)
        sizes = [r.size * (top if each else 1) for r, each in regions if r.mode != "history"]
        if not any(of_experts) and "sort" in (op.core, *(p.core for p in producers if p)):
            rows *= top  # its rows are pairs of a row and a choice
        if op.core == "sample" or not sizes:  # `sample` reads only what the shortlist found
            sizes = [1]
        items = rows * (1 if op.core == "router" else ceil_div(max(sizes), _LEAST_ITEM_COLUMNS))
        laps = np.maximum(-((self.timeline.tasks.first[own] - items) // op.units), 0)
        columns = laps * rows * sum(sizes) / max(items, 1) / 1e3
        chunks = len(self.chunks) * sum(sizes) / op.units / 1e3
        return {
            "busy": laps > 0,
            "columns": columns,
            "chunk columns": chunks * (op.core != "rowwise"),
            "all pairs": rows / 1e3 * (op.core == "sort"),  # which each of its workers counts
        }

    def ops(self) -> Iterator[Counted]:
        top = 1  # of the latest route
        for number, op in enumerate(self.timeline.manifest.ops):
            own, cost_class = self.timeline.tasks.of_op(number), op.core
            if op.choices and not op.runs_an_expert:
                top = op.choices[1] - op.choices[0]
            if op.core == "matmul":
                cost_class, counts = self._matmul(op, own, top)
            elif op.core == "attention":
                counts = self._attention(op, own)
            elif op.core == "recurrence":
                counts = self._recurrence(own)
            else:
                counts = self._by_columns(op, own, top)
            modes = {region.mode for region in op.regions}
            if {"history", "append"} <= modes and "write" not in modes:
                cost_class = f"commit of a {cost_class}"  # a round's, which has code of its own
            yield Counted(own, cost_class, {"task": 1, **counts})


def times_ns(timeline: Timeline, profile: Profile, step: int) -> tuple[Array, Array]:
    """Each task's work, and the part of it that follows the landing of its last tile."""
    assert profile.many_rows
    classes, (work, tail) = profile.many_rows.tasks, np.zeros((2, len(timeline.tasks)))
    for op in StepCounter(timeline, step, profile).ops():
        similar = classes.get(_SIMILAR_CLASSES.get(op.cost_class, USUAL_CLASS))
        costs = classes.get(op.cost_class) or similar or classes.get(USUAL_CLASS, {})
        parts = {name: count * costs.get(name, 0) for name, count in op.counts.items()}
        finishing = sum(parts.get(name, 0) for name in _FINISHING)
        work[op.tasks] = sum(parts.values())
        tail[op.tasks] = parts["task"] + finishing / np.maximum(op.counts.get("jobs", 1), 1)
    return work, tail


def spilled_bytes(timeline: Timeline, step: int) -> Array:
    """For each task. A prompt's experts are taken to move their activations through memory."""
    sizes = np.zeros(len(timeline.tasks))
    if timeline.kind.rows <= MEMORY_BOUND_ROWS:
        return sizes
    for number, op in enumerate(timeline.manifest.ops):
        if op.runs_an_expert and op.core == "matmul":
            row_bytes = BF16_BYTES * sum(region.size for region in op.regions)
            sizes[timeline.tasks.of_op(number)] = (
                timeline.experts(step, op).size * row_bytes / op.units
            )
    return sizes


def routes(ops: tuple[Op, ...]) -> list[int]:
    """For each op, how many routes have been sorted before it. Its loader waits for the latest."""
    return list(accumulate((op.core == "sort" for op in ops[:-1]), initial=0))
