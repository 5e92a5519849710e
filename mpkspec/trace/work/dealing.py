"""Which jobs each worker gets in a step of many rows, as the device deals them.

The twin of cuda/kernel/dispatcher.cuh and cuda/matmul/tiling.cuh, and of the pieces that
cuda/step/plan.cuh makes. A trace stores what follows from it, so it may change with them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpkspec.ir.layout import (
    LEAST_PART_STRIPS,
    MEMORY_BOUND_ROWS,
    MOST_K_PARTS,
    PIECE_ROWS,
    PREFILL_QUERIES,
    SLAB_TOKENS,
    THIN_BLOCKS,
    WARPS,
    ceil_div,
    round_up,
)
from mpkspec.ir.step_tables import LEAST_PART_TOKENS, attends_by_row
from mpkspec.ir.values import Array


class Tiling(NamedTuple):
    groups: int
    group_rows: int
    whole_tiles: int
    parts: int  # along K, of each other tile
    cycles: int


def tiling(groups: int, group_rows: int, column_tiles: int, strips: int, workers: int) -> Tiling:
    rounds, left = divmod(groups * column_tiles, workers)
    tile_cycles, finish_cycles = strips * (4 * group_rows + 300), 1000 + 34 * group_rows
    sum_cycles = 3000 + 12 * group_rows
    parts = max(1, min(workers // left, strips // LEAST_PART_STRIPS, MOST_K_PARTS)) if left else 1
    if tile_cycles // parts + sum_cycles >= tile_cycles:
        parts = 1
    cycles = rounds * (tile_cycles + finish_cycles)
    if left:
        cycles += (tile_cycles + finish_cycles) // parts + sum_cycles * (parts > 1)
    return Tiling(groups, group_rows, rounds * workers, parts, cycles)


def best_tiling(rows: int, tile_rows: int, column_tiles: int, strips: int, workers: int) -> Tiling:
    fewest = ceil_div(rows, tile_rows)
    counts = range(fewest, fewest + (3 if rows > MEMORY_BOUND_ROWS else 1))
    sizes = (round_up(ceil_div(rows, count), 16) for count in counts)
    tilings = (tiling(ceil_div(rows, n), n, column_tiles, strips, workers) for n in sizes)
    return min(tilings, key=lambda own: own.cycles)


def _expand(counts: Array) -> tuple[Array, Array]:
    """Makes `counts[i]` entries of each i. Gives each entry's i, and its turn among those."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _ceil(numbers: Array, step: int | Array) -> Array:
    return -(-numbers // step)


@dataclass(frozen=True)
class MatmulShape:
    workers: int
    blocks: int
    strips: int
    slice_strips: int
    tile_rows: int
    thin_blocks: int  # the most in a job of 32 rows, or 0 if it is not thin
    cluster: int
    band_blocks: int = 0


class MatmulJobs(NamedTuple):
    worker: Array
    rows: Array
    blocks: Array
    slices: Array
    strips: Array
    sharers: Array  # the groups of rows that read the same weights


def _thin_jobs(shape: MatmulShape, rows: int) -> MatmulJobs:
    """Each worker's own blocks of each band, in as few equal jobs as hold them."""
    firsts = shape.blocks * np.arange(shape.workers + 1) // shape.workers
    edges = np.union1d(firsts, np.arange(0, shape.blocks, shape.band_blocks or shape.blocks))
    has_sets = shape.thin_blocks == THIN_BLOCKS and shape.slice_strips > 1 and rows <= 16
    sets = (2 if rows > 8 else 3) if has_sets else 1
    run, turn = _expand(jobs := _ceil(own := np.diff(edges), shape.thin_blocks * sets))
    worker = np.searchsorted(firsts, edges[run], side="right") - 1
    blocks = (own[run] + jobs[run] - 1 - turn) // jobs[run]
    each, slices = np.ones_like(worker), ceil_div(shape.strips, shape.slice_strips)
    return MatmulJobs(worker, rows * each, blocks, slices * each, shape.strips * each, each)


def matmul_jobs(shape: MatmulShape, rows: Array, of_pairs: bool) -> MatmulJobs:
    """`rows` has the rows of each chosen expert, or else one number: all the rows."""
    if shape.thin_blocks:
        return _thin_jobs(shape, int(rows[0]))
    cluster, workers = shape.cluster, shape.workers // shape.cluster  # each counts as one worker
    column_tiles = ceil_div(shape.blocks, WARPS * cluster)
    slices = ceil_div(shape.strips, shape.slice_strips)
    sizes, group_rows = (column_tiles, shape.strips, workers), shape.tile_rows
    if of_pairs:
        groups, places = int(_ceil(rows, group_rows).sum()), int(8 * _ceil(rows, 8).sum())
        chosen = tiling(groups, places // groups, *sizes)
    else:
        chosen = best_tiling(int(rows[0]), shape.tile_rows, *sizes)
        group_rows = chosen.group_rows
    is_whole = np.arange(chosen.groups * column_tiles) < chosen.whole_tiles
    parts = np.where(is_whole, 1, min(chosen.parts, slices))
    tile, part = _expand(parts)
    job, member = _expand(np.full(len(tile), cluster))
    tile, part = tile[job], part[job]
    if of_pairs:
        group, column_tile = np.divmod(tile, column_tiles)
    else:
        column_tile, group = np.divmod(tile, chosen.groups)
    sharers = _ceil(rows, group_rows)
    matrix, turn = (of_group[group] for of_group in _expand(sharers))
    first, last = slices * part // parts[tile], slices * (part + 1) // parts[tile]
    return MatmulJobs(
        worker=job % workers * cluster + member,
        rows=np.minimum(group_rows, rows[matrix] - turn * group_rows),
        blocks=np.minimum(WARPS, shape.blocks - (column_tile * cluster + member) * WARPS),
        slices=last - first,
        strips=np.minimum(last * shape.slice_strips, shape.strips) - first * shape.slice_strips,
        sharers=sharers[matrix],
    )


class Pieces(NamedTuple):
    """Those of prompts first, and in each kind the longest context first."""

    position: Array
    rows: Array
    part: Array
    parts: Array
    decodes: Array


def pieces(position: Array, rows: Array, decode_parts: int) -> Pieces:
    """Of a step's chunks."""
    decodes = rows == 1
    context = (position + 1) * decodes
    part_tokens = max(LEAST_PART_TOKENS, int(context.sum()) // decode_parts + 1)
    parts = np.maximum(1, context // part_tokens)
    chunk, turn = _expand(np.where(decodes, parts, _ceil(rows, PIECE_ROWS)))
    decodes, parts = decodes[chunk], parts[chunk]
    skipped = turn * PIECE_ROWS * ~decodes
    position, rows = position[chunk] + skipped, np.minimum(rows[chunk] - skipped, PIECE_ROWS)
    order = np.lexsort((-((position + rows) // parts), decodes))
    return Pieces(*(own[order] for own in (position, rows, turn * decodes, parts, decodes)))


@dataclass(frozen=True)
class AttentionShape:
    workers: int
    kv_heads: int
    group: int  # query heads to a KV head
    bundles: int  # of those, when decoding
    window: int | None
    prefill_slabs: int  # in a tile
    decode_slabs: int
    decode_parts: int
    prefill_queries: int = PREFILL_QUERIES  # in a job
    prefill_passes: int = 1  # how often such a job runs
    in_rounds: bool = False


class AttentionJobs(NamedTuple):
    worker: Array
    queries: Array  # pairs of a row and a head
    slabs: Array


def attention_jobs(shape: AttentionShape, position: Array, rows: Array) -> AttentionJobs:
    """Of a step's chunks."""
    if shape.in_rounds and attends_by_row(int(rows.sum()), shape.decode_parts):
        chunk, turn = _expand(rows)
        position, rows = position[chunk] + turn, np.ones_like(turn)
    listed, group = pieces(position, rows, shape.decode_parts), shape.group
    batches = np.where(listed.decodes, shape.bundles, PIECE_ROWS // shape.prefill_queries * group)
    piece, turn = _expand(shape.kv_heads * batches)
    position, rows, part, parts, decodes = (column[piece] for column in listed)
    first_query = turn % batches[piece] * shape.prefill_queries * ~decodes
    last_query = np.minimum(rows * group, first_query + shape.prefill_queries)
    queries = np.where(decodes, group // shape.bundles, last_query - first_query)

    tile = np.where(decodes, shape.decode_slabs, shape.prefill_slabs)
    oldest = position + first_query // group + 1 - shape.window if shape.window else 0
    first = np.maximum(0, oldest) // SLAB_TOKENS // tile * tile
    last = _ceil(position + np.where(decodes, 1, _ceil(last_query, group)), SLAB_TOKENS)
    tiles = _ceil(last - first, tile)
    start, end = (first + tiles * own // parts * tile for own in (part, part + 1))
    slabs = np.where(decodes, np.minimum(last, end), end) - start

    lap, worker = np.divmod(np.arange(len(piece)), shape.workers)
    worker = np.where(lap % 2, shape.workers - 1 - worker, worker)  # back and forth
    passes = np.where(decodes, 1, shape.prefill_passes) * (queries > 0)
    return AttentionJobs(*(np.repeat(own, passes) for own in (worker, queries, slabs)))
