"""The plans of steps of one row, in which the time that each task takes counts for most."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.matmul import Product
from mpkspec.ir.cores.split_attention import (
    Division,
    long_division,
    long_from,
    short_division,
    split,
)
from mpkspec.ir.program import FusedOp, Plan, StepKind
from mpkspec.lower.expert_sums import without_the_sum
from mpkspec.lower.schedule.place import with_ops
from mpkspec.lower.schedule.waves import sort_into_waves
from mpkspec.schema.tuning import Tuning


def _short_divisions(ops: Sequence[FusedOp], sms: int, tuning: Tuning) -> dict[Attention, Division]:
    """Beside a product, as with a parallel residual, there are no idle SMs for more parts."""
    busy_waves = {op.wave for op in ops if isinstance(op.core, Product)}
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


def _with_attention_split(plan: Plan, kind: StepKind) -> Iterator[FusedOp]:
    shorts = _short_divisions(plan.ops, kind.sms, kind.tuning)
    for op in plan.ops:
        if isinstance(core := op.core, Attention):
            division = shorts[core]
            if kind.long_from and long_from(core, division, kind.sms, kind.tuning):
                division = long_division(core, kind.sms)
            if division.splits > 1:
                parts, merge = split(core, division)
                yield FusedOp(parts, (*op.members[:-1], parts.output), parts.output, op.name)
                op = FusedOp(merge, (merge.output,), merge.output, "merge")
        yield op


def plan_one_row(plan: Plan, kind: StepKind) -> Plan:
    """With the sum over a route's slots set apart, all of them share a wave and the SMs."""
    ops = tuple(without_the_sum(_with_attention_split(plan, kind)))
    return with_ops(plan, sort_into_waves(replace(plan.graph, ops=ops)), reuse=not kind.polls)
