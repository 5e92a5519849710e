"""The plans of steps of many rows, whose ops run as pools of workers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from mpkspec.ir import expr
from mpkspec.ir.bucket import Bucket
from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.gemm import Gemm
from mpkspec.ir.cores.paged_attention import Append, PagedAttention
from mpkspec.ir.cost import distinct_experts
from mpkspec.ir.layout import (
    CLUSTER_SMS,
    MAX_SEQUENCES,
    MEMORY_BOUND_ROWS,
    THIN_ROWS,
    WARPS,
    ceil_div,
    worth_a_cluster,
)
from mpkspec.ir.program import FusedOp, Plan
from mpkspec.ir.values import RowSet, Value
from mpkspec.lower.schedule.heads import fold_heads
from mpkspec.lower.schedule.norms import fold_norms
from mpkspec.lower.schedule.place import with_ops
from mpkspec.lower.schedule.waves import sort_into_waves


def _bundled(core: Attention) -> Attention:
    return replace(core, bundle=core.widest_bundle(core.code.many_rows_bundle))


def _decode_parts(ops: Iterable[FusedOp], sms: int) -> int:
    """Enough to give each SM jobs, however few sequences decode."""
    cores = (_bundled(op.core) for op in ops if isinstance(op.core, Attention))
    parts = (core.code.decode_jobs * sms // core.row_units for core in cores)
    return min(MAX_SEQUENCES, max(1, min(parts, default=2 * sms)))


def _for_bucket(plan: Plan, bucket: Bucket) -> Iterator[FusedOp]:
    part_rows = RowSet("fixed", _decode_parts(plan.ops, bucket.sms))
    for op in plan.ops:
        if isinstance(core := op.core, Attention):
            whole, node = core.output, core.node
            appended = replace(whole, name="appended", size=node.cache.size)
            members = (*expr.named_in(*Append(core).expressions), appended)
            if node.appends:
                yield FusedOp(
                    Append(core), members, appended, op.name.replace("attention", "append")
                )
            size = core.heads * (core.value_dim + 1)
            parts = Value(f"{whole.name}_parts", size, whole.op, whole.origin, rows=part_rows)
            paged = PagedAttention(_bundled(core), parts)
            yield replace(op, core=paged, members=tuple(m for m in op.members if m not in members))
        elif isinstance(core, Gemm) and core.expert and (rows := core.rows).table:
            copies = distinct_experts(rows.experts, rows.top, bucket.rows)
            yield replace(op, core=replace(core, copies=copies))
        elif isinstance(core, Gemm) and bucket.rows == THIN_ROWS and not core.rows.table:
            yield replace(op, core=replace(core, is_thin=True))
        else:
            yield op


def _cluster(op: FusedOp, wave: list[FusedOp], bucket: Bucket) -> int:
    """A matmul's workers go in clusters where its tiles of columns and the SMs divide evenly."""
    if not isinstance(op.core, Gemm) or op.core.band_blocks:
        return 1
    if not worth_a_cluster(bucket.rows, bool(op.core.expert)):
        return 1
    divides = ceil_div(op.core.pack.blocks, WARPS) % CLUSTER_SMS == bucket.sms % CLUSTER_SMS == 0
    return CLUSTER_SMS if divides and CLUSTER_SMS * len(wave) <= bucket.sms else 1


def _with_workers(wave: list[FusedOp], bucket: Bucket) -> Iterator[FusedOp]:
    """A wave's ops share the SMs by their work, and each has at least one cluster."""
    most = {op: op.core.most_workers(bucket.capacity(op.core.rows)) for op in wave}
    cluster = {op: _cluster(op, wave, bucket) for op in wave}
    workers, spare = dict(cluster), bucket.sms - sum(cluster.values())
    while wanting := [op for op in wave if cluster[op] <= min(spare, most[op] - workers[op])]:
        busiest = max(wanting, key=lambda op: op.core.work / workers[op])
        workers[busiest] += cluster[busiest]
        spare -= cluster[busiest]
    for op in wave:
        pool = replace(op.core, workers=workers[op], cluster=cluster[op])
        yield replace(op, core=pool) if most[op] else op


def plan_many_rows(plan: Plan, bucket: Bucket) -> Plan:
    ops = tuple(_for_bucket(plan, bucket))
    if bucket.rows <= MEMORY_BOUND_ROWS:  # every job of a matmul then has all the rows
        ops = fold_norms(ops)
    ops = fold_heads(ops, bucket.rows, plan.graph.source.kept)
    graph = sort_into_waves(replace(plan.graph, ops=ops))
    waves = (list(wave) for _, wave in groupby(graph.ops, lambda op: op.wave))
    ops = tuple(op for wave in waves for op in _with_workers(wave, bucket))
    return with_ops(plan, replace(graph, ops=ops), bucket)
