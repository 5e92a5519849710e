"""The plan of a decode step over a long context. Its weights and cache lie as for any other."""

from collections.abc import Iterator
from dataclasses import replace

from mpkspec.ir.cores.split_attention import split, splits_from
from mpkspec.ir.program import FusedOp, Plan
from mpkspec.lower.place import with_ops
from mpkspec.lower.waves import sort_into_waves


def long_from(plan: Plan, sms: int) -> int | None:
    """The context from which some attention is better split."""
    return min(filter(None, (splits_from(op.core, sms) for op in plan.ops)), default=None)


def _split_ops(plan: Plan, sms: int) -> Iterator[FusedOp]:
    for op in plan.ops:
        if splits_from(op.core, sms):
            parts, merge = split(op.core, sms)
            yield FusedOp(parts, (*op.members[:-1], parts.output), parts.output, op.name)
            yield FusedOp(merge, (merge.output,), merge.output, "merge")
        else:
            yield op


def split_over_context(plan: Plan, sms: int) -> Plan:
    return with_ops(plan, sort_into_waves(replace(plan.graph, ops=tuple(_split_ops(plan, sms)))))
