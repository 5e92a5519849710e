"""Completes a step with sampling, and orders its ops by how early each can run."""

from dataclasses import replace

from mpkspec.ir.cores.sample import SEGMENT, Advance, Shortlist
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.program import FusedOp, OpGraph
from mpkspec.ir.values import Cache, Value


def add_sampling(graph: OpGraph) -> OpGraph:
    logits = graph.source.logits
    candidates = Value("candidates", 2 * ceil_div(logits.size, SEGMENT), "argmax", logits.origin)
    token = Value("token", 1, "argmax", logits.origin)
    shortlist = FusedOp(Shortlist(logits, candidates), (candidates,), candidates, "shortlist")
    advance = FusedOp(Advance(logits, candidates), (token,), token, "sample")
    return replace(graph, ops=(*graph.ops, shortlist, advance))


def sort_into_waves(graph: OpGraph) -> OpGraph:
    """The ops of a wave do not depend on each other, so they share the SMs between them."""
    ready: dict[Value | Cache, int] = {}
    ops = []
    for op in graph.ops:
        accesses = op.core.accesses
        wave = max((ready[a.target] for a in accesses if a.mode == "read"), default=0)
        ready.update({a.target: wave + 1 for a in accesses if a.mode == "write"})
        ops.append(replace(op, wave=wave))
    return replace(graph, ops=tuple(sorted(ops, key=lambda op: op.wave)))
