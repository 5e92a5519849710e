"""The bytes that a step moves."""

from collections import Counter

from mpkspec.ir import expr
from mpkspec.ir.cores.base import Core
from mpkspec.ir.graph import Graph
from mpkspec.ir.layout import BF16_BYTES, PAGE_TOKENS
from mpkspec.ir.values import Cache, Tensor


def _weight_elements(graph: Graph, rows: int) -> float:
    """A row's experts all differ, so each of a route's slots reads a copy of its own."""
    elements: dict[tuple[Tensor, expr.Column | None], int] = {}
    for node in expr.walk(*graph.definitions.values()):
        if isinstance(node, expr.Dot | expr.Vector) and node.tensor.data is None:
            elements[node.tensor, node.expert] = node.tensor.elements
        elif isinstance(node, expr.Lookup):
            elements.setdefault((node.tensor, None), node.size)
        elif isinstance(node, expr.Attend) and node.sinks:
            elements[node.sinks, None] = node.sinks.elements
    slots = Counter((tensor, slot.value) for tensor, slot in elements if slot)
    shared = sum(count for (_, slot), count in elements.items() if not slot)
    return shared + sum(
        stack.elements * distinct_experts(len(stack.copies), chosen, rows)
        for (stack, _), chosen in slots.items()
    )


def distinct_experts(experts: int, chosen: int, rows: int) -> float:
    """Expected under uniform routing: a row adds those of its own that no earlier row chose."""
    return sum(chosen * (1 - chosen / experts) ** earlier for earlier in range(rows))


def _caches(graph: Graph) -> list[Cache]:
    return [n.cache for n in expr.walk(*graph.definitions.values()) if isinstance(n, expr.Attend)]


def floor_bytes(graph: Graph, context: float, rows: int = 1) -> float:
    """What a step must read, unpadded and in bfloat16, with `context` tokens cached a row."""
    cached = sum(2 * cache.size * cache.visible(context) for cache in _caches(graph))
    return BF16_BYTES * (_weight_elements(graph, rows) + rows * cached)


def cached_token_bytes(graph: Graph) -> dict[int | None, int]:
    """What one cached token adds to the floor, by the window that it must lie in to count."""
    by_window: Counter[int | None] = Counter()
    for cache in _caches(graph):
        by_window[cache.window] += 2 * cache.size * BF16_BYTES
    return dict(by_window)


def streamed_bytes(core: Core, context: int) -> int:
    """What the loader sends for one unit of a core."""
    stream = core.stream(1)
    if stream is None:
        return 0
    whole = int(stream.unit_bytes * stream.count * stream.copies)
    if isinstance(stream.source, Cache):
        whole = int(whole * stream.source.visible(context)) // PAGE_TOKENS
    return whole // stream.splits
