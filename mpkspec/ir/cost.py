"""The bytes that a step moves."""

from mpkspec.ir import expr
from mpkspec.ir.cores.base import Core
from mpkspec.ir.graph import Graph
from mpkspec.ir.layout import BF16_BYTES, PAGE_TOKENS, Pack
from mpkspec.ir.values import Tensor


def floor_bytes(graph: Graph, context: float) -> float:
    """What a decode step must read, unpadded and in bfloat16, with `context` tokens cached."""
    elements: dict[Tensor, int] = {}
    cached = 0
    for node in expr.walk(*graph.definitions.values()):
        if isinstance(node, expr.Dot | expr.Vector) and node.tensor.data is None:
            elements[node.tensor] = node.tensor.elements
        elif isinstance(node, expr.Lookup):
            elements.setdefault(node.tensor, node.size)
        elif isinstance(node, expr.Attend):
            cached += 2 * node.cache.size
    return BF16_BYTES * (sum(elements.values()) + cached * context)


def streamed_bytes(core: Core, context: int) -> int:
    """What the loader sends for one unit of a core."""
    stream = core.stream(1)
    if stream is None:
        return 0
    if isinstance(stream.source, Pack):
        return stream.unit_bytes
    return stream.unit_bytes * context // PAGE_TOKENS
