"""Moves each RMS norm of a step of many rows into the op before it and the matmuls after it.

A norm as an op of its own costs a hand-off and a pass over its input, in which memory is idle.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TypeGuard

from mpkspec.ir import expr
from mpkspec.ir.cores.base import Core, Mismatch
from mpkspec.ir.cores.gemm import Gemm
from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.cores.norm_feed import NormFeed
from mpkspec.ir.cores.rowwise import Rowwise
from mpkspec.ir.expr import Named, Read
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.program import FusedOp
from mpkspec.ir.values import Value

_MOST_LOADS = 2  # for the op before: the norm's input, which it has already, and its weight


def _with_norm_inside(core: Core, norm: Rowwise) -> Matmul | None:
    """As a step of one row would have it, if the core is a matmul of the norm's output."""
    if not isinstance(core, Gemm) or core.operand is not Read(norm.output) or core.expert:
        return None
    if norm.output in expr.sources(core.epilogue):
        return None
    root = expr.substitute(core.root, {core.operand: Named(norm.output, norm.root)})
    with suppress(Mismatch):
        fused = Matmul.match(core.output, root)
        has_one_mean = len(fused.terms) == 1
        if has_one_mean and not any(map(expr.group_of, expr.walk(fused.operand, *fused.terms))):
            return fused
    return None


def _can_feed(core: Core) -> TypeGuard[Gemm | Rowwise]:
    if not isinstance(core, Gemm | Rowwise) or core.feed or core.rows.table:
        return False
    return isinstance(core, Rowwise) or (len(core.pack.tensors) == 1 and not core.band_blocks)


def _input_of(norm: Rowwise) -> Value | None:
    loads = [node for node in expr.walk(norm.root) if isinstance(node, expr.Activation)]
    is_light = len(loads) == 1 and expr.count_loads(norm.root) <= _MOST_LOADS
    return loads[0].value if is_light and isinstance(loads[0], Read) else None


def _feed(before: Gemm | Rowwise, norm: Rowwise, fused: Matmul) -> NormFeed:
    output, run = norm.output, before.columns_written_together
    unscaled = replace(output, name=f"{output.name}_unscaled")
    parts = replace(output, name=f"{output.name}_mean_parts", size=ceil_div(output.size, run))
    return NormFeed(before.output, fused.operand, fused.terms[0], unscaled, parts, run)


def fold_norms(ops: Iterable[FusedOp]) -> tuple[FusedOp, ...]:
    """A norm that others read too stays for them, and runs beside the matmuls."""
    kept = dict(enumerate(ops))
    writers = {op.members[-1]: number for number, op in kept.items()}
    readers: dict[object, set[int]] = defaultdict(set)
    for number, op in kept.items():
        for access in (access for access in op.core.accesses if access.mode == "read"):
            readers[access.target].add(number)

    for number in list(kept):
        op, norm = kept[number], kept[number].core
        if not isinstance(norm, Rowwise) or not (source := _input_of(norm)):
            continue
        before = kept[writers[source]]
        tried = ((n, _with_norm_inside(kept[n].core, norm)) for n in sorted(readers[norm.output]))
        matmuls = {n: fused for n, fused in tried if fused}
        if not (matmuls and _can_feed(before.core)):
            continue
        feed = _feed(before.core, norm, next(iter(matmuls.values())))
        kept[writers[source]] = replace(before, core=replace(before.core, feed=feed))
        for n, fused in matmuls.items():
            core = kept[n].core
            assert isinstance(core, Gemm)
            core = replace(core, root=fused.root, epilogue=fused.epilogue)
            core = replace(core, operand=Read(feed.unscaled), mean_parts=feed.mean_parts)
            kept[n] = replace(kept[n], core=core, members=(*op.members, *kept[n].members))
        if readers[norm.output] == matmuls.keys():
            del kept[number]
    return tuple(kept.values())
