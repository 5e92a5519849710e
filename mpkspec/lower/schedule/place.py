"""Gives every activation, weight and cache its place in memory."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from mpkspec.ir.layout import ALIGN_BYTES, BF16_BYTES, Buffer, head_page_bytes, round_up
from mpkspec.ir.program import OpGraph, Plan
from mpkspec.ir.values import Cache, Value

# Reusing a few buffers keeps them in L2. After this many waves the old readers have, as a rule,
# ended before anything that the new writer waits for anyway, so the reuse costs no event.
_WAVES_BEFORE_REUSE = 3

Item = TypeVar("Item")


def _end_to_end(items: Iterable[Item], size: Callable[[Item], int]) -> tuple[dict[Item, int], int]:
    offsets, total = {}, 0
    for item in dict.fromkeys(items):
        offsets[item], total = total, total + size(item)
    return offsets, total


def _place_activations(graph: OpGraph, reuse: bool) -> tuple[dict[Value, Buffer], int]:
    reads = [(op, a) for op in graph.ops for a in op.core.accesses if a.mode == "read"]
    last_wave = {access.target: op.wave for op, access in reads}
    exact = {access.target for _, access in reads if not access.as_bf16}
    buffers: dict[Value, Buffer] = {}
    # For each shape of buffer, a heap of (the wave from which it is free, its offset).
    pools: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)
    total = 0
    for op in graph.ops:
        for value in (a.target for a in op.core.accesses if a.mode == "write"):
            assert isinstance(value, Value)
            stride = round_up(value.size, ALIGN_BYTES // BF16_BYTES)
            buffer = Buffer(total, stride, "float" if value in exact else "bf16", value.ranks)
            pool = pools[replace(buffer, offset_bytes=0)]
            if reuse and pool and pool[0][0] <= op.wave:
                buffer = replace(buffer, offset_bytes=heapq.heappop(pool)[1])
            else:
                total += buffer.row_bytes
            buffers[value] = buffer
            heapq.heappush(pool, (last_wave[value] + _WAVES_BEFORE_REUSE, buffer.offset_bytes))
    return buffers, total


def place(graph: OpGraph) -> Plan:
    cores = [op.core for op in graph.ops]
    packs = (pack for core in cores for pack in core.packs)
    caches = (a.target for core in cores for a in core.accesses if isinstance(a.target, Cache))
    routes = {op.members[-1]: op.core.choices for op in graph.ops if op.core.choices}
    return Plan(
        graph,
        *_place_activations(graph, reuse=True),
        *_end_to_end(packs, lambda pack: pack.bytes),
        *_end_to_end(caches, lambda cache: cache.heads * head_page_bytes(cache)),
        *_end_to_end(routes, routes.__getitem__),
    )


def with_ops(plan: Plan, graph: OpGraph, reuse: bool = True) -> Plan:
    """For another kind of step, which has activations of its own and shares the rest."""
    buffers, row_bytes = _place_activations(graph, reuse)
    return replace(plan, graph=graph, buffers=buffers, row_bytes=row_bytes)
