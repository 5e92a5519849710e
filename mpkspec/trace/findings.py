"""The few things that most deserve attention, in plain sentences that end in something to try."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.ledger.advice import Advice, advice
from mpkspec.trace.ledger.bound import peak_flops
from mpkspec.trace.ledger.causes import Account, Cause, Entry, Ledger
from mpkspec.trace.ledger.stretches import Stretches
from mpkspec.trace.step import State, Step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.sentences import microseconds

_SHOWN = 3
_LEAST_RATIO_ON_A_CPU = 3  # of a slow task to its peers, where times are noisy
_SLOW_TASK_WEIGHT = 10  # in ranking: it is a fault, and the other causes are the price of a design

# A slow task has a finding of its own, and the FLOPs' time is part of the step's bound.
_NOT_FINDINGS = Cause.SLOW_TASK, Cause.PEAK_FLOPS


@dataclass(frozen=True)
class Finding:
    kind: Literal["slow task", "op", "hand-offs", "communication"]
    cost_ns: float
    problem: str
    task: int  # to look at
    advice: Advice
    remedy: str | None = None  # a what-if that would tell what removing it is worth
    cause: Cause | None = None  # None where the steps have no ledger

    @property
    def text(self) -> str:
        """Without advice that a simulation may withdraw. A report simulates it, and adds it."""
        return self.problem if self.advice.what_if else f"{self.problem} {self.advice.text}"


def _slow_tasks(totals: Totals) -> Iterator[Finding]:
    run = totals.spent[:, State.WORKING :].sum(axis=1)
    typical, overrun = totals.peers.typical(run), totals.overrun * (totals.slow_ns > 0)
    if totals.is_serial:
        overrun = overrun * (run > _LEAST_RATIO_ON_A_CPU * typical)
    for task in np.argsort(-overrun)[:_SHOWN].tolist():
        if cost_ns := float(overrun[task]):
            problem = (
                f"One slow task costs {microseconds(cost_ns)}: {totals.timeline.describe(task)}. "
                f"It runs for {microseconds(run[task])}, where similar ones take "
                f"{microseconds(typical[task])}."
            )
            entry = Entry(Cause.SLOW_TASK, totals.timeline.op_of(task), cost_ns, task)
            to_try = advice(totals, entry)
            yield Finding("slow task", cost_ns, problem, task, to_try, cause=Cause.SLOW_TASK)


def _remote_waits(totals: Totals) -> float:
    """How many tasks of a step's critical path wait for other ranks."""
    return float(totals.critical_share[totals.critical[:, State.COMMUNICATION] > 0].sum())


def _waits_text(totals: Totals, state: State, count: float, cost_ns: float) -> str:
    on_path_ns = float(totals.critical[:, state].sum())
    return (
        f"The critical path has {count:.0f} of them, at {microseconds(on_path_ns / count)} each, "
        f"and loading hides {max(0, 1 - cost_ns / on_path_ns):.0%} of that."
    )


def _op_text(totals: Totals, entry: Entry) -> str:
    """The evidence for a cause, in the op where it is largest."""
    timeline = totals.timeline
    total = totals.folds[timeline.fold[entry.task]]
    if entry.cause == Cause.TOO_FEW_JOBS:
        stretches = Stretches(Step(timeline, totals.steps[-1]))
        used = int(stretches.has_job[stretches.wave == stretches.wave[entry.task]].sum())
        return f", while {used} of {timeline.kind.sms} SMs {'has' if used == 1 else 'have'} work"
    if entry.cause == Cause.IMBALANCE:
        own = timeline.tasks.of_op(int(timeline.tasks.op[entry.task]))
        run = totals.spent[own, State.WORKING :].sum(axis=1)
        starts_ns = np.ptp(Step(timeline, totals.steps[-1]).ready[own])
        if starts_ns > np.ptp(run):
            return f", whose tasks start up to {microseconds(starts_ns)} apart"
        return f", whose tasks take from {microseconds(run.min())} to {microseconds(run.max())}"
    peak = peak_flops(timeline.manifest)
    if entry.cause == Cause.COMPUTE and timeline.kind.rows > 1 and total.flops and peak:
        rate = total.flops / total.cost_ns / 1e3
        return f", which runs at {rate:,.0f} of the card's {peak / 1e12:,.0f} TFLOP/s"
    return ""


def _of_account(totals: Totals, lost: Ledger, account: Account) -> Finding:
    cause, entry, manifest = account.cause, account.entries[0], totals.timeline.manifest
    cost = f"{microseconds(account.ns)}, {lost.share(account.ns):.0%} of the lost time"
    kind: Literal["op", "hand-offs", "communication"]
    if cause == Cause.HANDOFFS:
        count = totals.critical_share.sum() - _remote_waits(totals)
        kind, remedy = "hand-offs", "handoffs=free"
        waits = _waits_text(totals, State.HANDOFF, max(count, 1), account.ns)
        problem = f"Hand-offs take {cost}. {waits}"
    elif cause == Cause.COMMUNICATION:
        waits = _waits_text(totals, State.COMMUNICATION, _remote_waits(totals), account.ns)
        kind, remedy = "communication", "" if manifest.shared_gpu else "link=free"
        problem = f"Waits for communication take {cost}. {waits}"
    else:
        kind, remedy = "op", f"{entry.op.name}=free"
        label = cause.label[0].upper() + cause.label[1:]
        problem = (
            f"{label}: {cost}; {cause.meaning}. The largest part, {microseconds(entry.ns)}, is in "
            f"`{entry.op.name}` ({manifest.cite(entry.op.place)}){_op_text(totals, entry)}."
        )
    to_try = advice(totals, entry)
    return Finding(kind, account.ns, problem, entry.task, to_try, remedy or None, cause)


def _longest_ops(totals: Totals) -> Iterator[Finding]:
    """For steps that have no floor, and so no ledger."""
    to_try = Advice("Try `mpkspec report` on the spec, for where a GPU would lose time.")
    for total in totals.folds:
        op, count = total.ops[0], total.times
        working_ns = totals.spent[total.tasks, State.WORKING].sum()
        slow_ns = totals.overrun[total.tasks] @ (totals.slow_ns[total.tasks] > 0)
        if (cost_ns := float((working_ns if totals.is_serial else total.cost_ns) - slow_ns)) > 0:
            each = f", {microseconds(cost_ns / count)} in each of {count} layers" * (count > 1)
            line = totals.timeline.manifest.cite(op.place)
            problem = f"`{op.name}` ({line}) takes {microseconds(cost_ns)}{each}."
            task = totals.worst(total.tasks)
            yield Finding("op", cost_ns, problem, task, to_try, f"{op.name}=free")


def _importance(finding: Finding) -> float:
    return finding.cost_ns * (_SLOW_TASK_WEIGHT if finding.kind == "slow task" else 1)


def findings(totals: Totals) -> list[Finding]:
    """By cost, with that of a slow task counted ten times."""
    if totals.hung:
        return []
    if lost := ledger(totals):
        own = (a for a in lost.accounts if a.entries and a.ns > 0 and a.cause not in _NOT_FINDINGS)
        general = [_of_account(totals, lost, account) for account in own]
    else:
        general = list(_longest_ops(totals))
    return sorted([*_slow_tasks(totals), *general], key=_importance, reverse=True)[:_SHOWN]
