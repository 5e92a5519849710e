"""The plans of batches and wide steps. Their weights and cache lie as for any other step.

With many rows, a norm is no longer cheap enough for every SM to repeat. So each product's input
becomes an op of its own, which leaves it in bfloat16 as tensor cores take it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import groupby

from mpkspec.ir import expr
from mpkspec.ir.cores import batch, wide
from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.base import Core
from mpkspec.ir.cores.lanes import Laned, LanedRowwise
from mpkspec.ir.cores.matmul import Product
from mpkspec.ir.cores.rowwise import Rowwise
from mpkspec.ir.cores.sample import Advance
from mpkspec.ir.layout import BLOCK_ROWS
from mpkspec.ir.program import FusedOp, Plan, StepKind
from mpkspec.ir.values import Value
from mpkspec.lower.batch_experts import joined
from mpkspec.lower.expert_sums import without_the_sum
from mpkspec.lower.schedule.place import with_ops
from mpkspec.lower.schedule.waves import sort_into_waves


def _with_plain_inputs(plan: Plan) -> Iterator[FusedOp]:
    inputs: dict[expr.Expr, Value] = {}
    for op in plan.ops:
        if not isinstance(core := op.core, Product):
            yield op
            continue
        dots = [node for node in expr.walk(core.root) if isinstance(node, expr.Dot)]
        source = dots[0].arg
        if isinstance(source, expr.Read) and plan.buffers[source.value].dtype == "bf16":
            yield op
            continue
        if source not in inputs:
            named = expr.named_in(source)
            like = named[-1] if named else op.main
            name = like.name if named else f"{like.name}_in"
            inputs[source] = value = Value(name, source.size, like.op, like.origin)
            yield FusedOp(Rowwise.match(value, source), (*named[:-1], value), value, name)
        plain = expr.Read(inputs[source])
        root = expr.substitute(core.root, {d: expr.Dot(d.tensor, plain, d.expert) for d in dots})
        members = (*expr.named_in(root), core.output)
        yield replace(op, core=Product.match(core.output, root), members=members)


def _batch_ops(plan: Plan, kind: StepKind) -> Iterator[FusedOp]:
    lanes = min(kind.rows, kind.sms)
    for op in without_the_sum(_with_plain_inputs(plan)):
        match core := op.core:
            case Product():
                same = (getattr(core, field.name) for field in fields(core))
                yield replace(op, core=batch.BatchProduct(*same))
            case Rowwise():
                most = min(kind.rows * core.units, kind.sms) if expr.received(core.root) else lanes
                yield replace(op, core=LanedRowwise(core, most))
            case Attention():
                bundled = replace(core, bundle=core.widest_bundle)
                most = min(kind.sms, kind.rows * bundled.units)
                yield replace(op, core=batch.BatchAttention(bundled, most))
            case Advance():
                yield replace(op, core=batch.Choose(core, lanes, op.main))
                yield replace(op, core=batch.AdvanceBatch(op.main), name="advance")
            case _:
                yield op


def _wide_ops(plan: Plan) -> Iterator[FusedOp]:
    """With one lane each, and without sampling."""
    for op in _with_plain_inputs(plan):
        match core := op.core:
            case Product():
                yield replace(op, core=wide.WideProduct(core, 1))
            case Rowwise():
                yield replace(op, core=LanedRowwise(core, 1))
            case Attention():
                node, appended = core.node, replace(core.output, name="appended", size=1)
                members = (*expr.named_in(node.key, node.value), appended)
                yield FusedOp(wide.Append(core, 1, appended), members, appended, "append")
                members = (*expr.named_in(node.query), core.output)
                yield replace(op, core=wide.WideAttention(core, 1, appended), members=members)


def _reads(ops: Iterable[FusedOp]) -> set[object]:
    return {a.target for op in ops for a in op.core.accesses if a.mode == "read"}


def _leading_to_a_cache(ops: list[FusedOp]) -> list[FusedOp]:
    kept: list[FusedOp] = []
    needed: set[object] = set()
    for op in reversed(ops):
        if isinstance(op.core, wide.Append) or op.members[-1] in needed:
            kept.append(op)
            needed |= _reads([op])
    return kept[::-1]


def _work(core: Core) -> int:
    """Roughly, in multiplications a row."""
    assert isinstance(core, Laned)
    if isinstance(core.inner, Product):
        return core.inner.pack.blocks * BLOCK_ROWS * core.inner.pack.padded_depth
    width = max(access.target.size for access in core.accesses)
    return width * (4096 if isinstance(core, wide.WideAttention) else 256)


def _sharing_the_sms(ops: Iterable[FusedOp], sms: int) -> Iterator[FusedOp]:
    for _, members in groupby(ops, lambda op: op.wave):
        work = {op: _work(op.core) for op in members}
        for op, own in work.items():
            assert isinstance(op.core, Laned)
            yield replace(op, core=replace(op.core, lanes=max(1, sms * own // sum(work.values()))))


def has_wide_steps(plan: Plan) -> bool:
    """Experts go through prefill steps, and a model without a cache has nothing to fill."""
    return bool(plan.cache_offsets) and not plan.choices


def plan_batch(plan: Plan, kind: StepKind) -> Plan:
    graph = sort_into_waves(replace(plan.graph, ops=tuple(_batch_ops(plan, kind))))
    return with_ops(plan, sort_into_waves(replace(graph, ops=tuple(joined(graph.ops, kind)))))


def plan_wide(plan: Plan, kind: StepKind) -> Plan:
    ops = _leading_to_a_cache(list(_wide_ops(plan)))
    graph = sort_into_waves(replace(plan.graph, ops=tuple(ops)))
    read, last = _reads(ops), graph.ops[-1]
    unread = tuple(op.main for op in ops if op.members[-1] not in read)
    closing = FusedOp(wide.PassOver(unread), (last.main,), last.main, "advance", last.wave + 1)
    return with_ops(plan, replace(graph, ops=(*_sharing_the_sms(graph.ops, kind.sms), closing)))
