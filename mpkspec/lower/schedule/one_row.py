"""The plans of steps of one row, in which the time that each task takes counts for most."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mpkspec.ir.bucket import Bucket
from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.cores.split_attention import (
    Division,
    long_division,
    long_from,
    short_division,
    split,
)
from mpkspec.ir.program import FusedOp, Plan
from mpkspec.lower.schedule.place import with_ops
from mpkspec.lower.schedule.waves import sort_into_waves
from mpkspec.schema.tuning import Tuning


def _short_divisions(ops: Sequence[FusedOp], sms: int, tuning: Tuning) -> dict[Attention, Division]:
    """Beside a matmul, as with a parallel residual, there are no idle SMs for more parts."""
    busy_waves = {op.wave for op in ops if isinstance(op.core, Matmul)}
    return {
        op.core: short_division(op.core, 1 if op.wave in busy_waves else sms, tuning)
        for op in ops
        if isinstance(op.core, Attention)
    }


def first_long_context(plan: Plan, sms: int, tuning: Tuning) -> int | None:
    """The context from which some attention is better divided another way."""
    shorts = _short_divisions(plan.ops, sms, tuning).items()
    contexts = (long_from(core, short, sms, tuning) for core, short in shorts)
    return min(filter(None, contexts), default=None)


def _with_attention_split(plan: Plan, bucket: Bucket) -> Iterator[FusedOp]:
    shorts = _short_divisions(plan.ops, bucket.sms, bucket.tuning)
    for op in plan.ops:
        if isinstance(core := op.core, Attention):
            division = shorts[core]
            if bucket.long_from and long_from(core, division, bucket.sms, bucket.tuning):
                division = long_division(core, bucket.sms)
            if division.splits > 1:
                parts, merge = split(core, division)
                yield FusedOp(parts, (*op.members[:-1], parts.output), parts.output, op.name)
                op = FusedOp(merge, (merge.output,), merge.output, "merge")
        yield op


def plan_one_row(plan: Plan, bucket: Bucket) -> Plan:
    ops = tuple(_with_attention_split(plan, bucket))
    return with_ops(plan, sort_into_waves(replace(plan.graph, ops=ops)), bucket)
