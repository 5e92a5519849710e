"""The few things that most deserve attention, in plain sentences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mpkspec.trace.step import State
from mpkspec.trace.totals import Total, Totals
from mpkspec.trace.views.sentences import microseconds

_SHOWN = 3

# A task is singled out when it costs both this much time, and this share of the step.
_LEAST_OVERRUN_NS, _LEAST_OVERRUN_SHARE = 2000, 0.005
_LEAST_RATIO_ON_A_CPU = 3  # where times are noisy


@dataclass(frozen=True)
class Finding:
    kind: Literal["slow task", "op", "hand-offs", "communication"]
    cost_ns: float
    text: str
    task: int  # to look at
    remedy: str | None = None  # a what-if that would tell what mending it is worth


def _slow_tasks(totals: Totals) -> Iterator[Finding]:
    least_ns = max(_LEAST_OVERRUN_NS, _LEAST_OVERRUN_SHARE * totals.step_ns)
    run = totals.spent[:, State.WORKING :].sum(axis=1)
    typical, overrun = totals.peers.typical(run), totals.overrun
    if totals.is_serial:
        overrun = overrun * (run > _LEAST_RATIO_ON_A_CPU * typical)
    for task in np.argsort(-overrun)[:_SHOWN].tolist():
        if (cost_ns := float(overrun[task])) >= least_ns:
            text = (
                f"One slow task costs {microseconds(cost_ns)}: {totals.timeline.describe(task)}. "
                f"It runs for {microseconds(run[task])}, where its like take "
                f"{microseconds(typical[task])}."
            )
            yield Finding("slow task", cost_ns, text, task)


def _reason(totals: Totals, total: Total) -> str:
    spent, sms = total.spent_ns, totals.timeline.kind.sms
    receives = any(r.exchanged and r.mode == "read" for r in total.ops[0].regions)
    if receives and total.caused_ns + spent[State.COMMUNICATION] > total.cost_ns / 2:
        return "SMs wait for it, while it waits for every rank's last put"
    used = round(len(total.tasks) / total.times)
    narrow = f"it runs on {used} of {sms} SMs while the others wait"
    own = "the work itself" if total.floor_ns is None else "work that outlasts its bytes"
    reasons = {
        narrow if used < 0.75 * sms else "SMs wait for its last tasks to end": total.caused_ns,
        "its tasks are slow to learn that their inputs are ready": spent[State.HANDOFF],
        own if spent[State.WORKING] > spent[State.STARVED] else "its weights arrive slowly": (
            spent[State.WORKING :].sum() - (total.floor_ns or 0)
        ),
    }
    return max(reasons, key=reasons.__getitem__)


def _costly_ops(totals: Totals, explained: list[Finding]) -> Iterator[Finding]:
    for total in totals.folds:
        op, count = total.ops[0], total.times
        counted_ns = sum(found.cost_ns for found in explained if found.task in total.tasks)
        own_ns = (
            totals.spent[total.tasks, State.WORKING].sum() if totals.is_serial else total.cost_ns
        )
        if (cost_ns := float(own_ns) - (total.floor_ns or 0) - counted_ns) <= 0:
            continue
        over = " more than its bytes need" if total.floor_ns else ""
        each = f", {microseconds(cost_ns / count)} in each of {count} layers" if count > 1 else ""
        text = (
            f"`{op.name}` ({totals.timeline.manifest.cite(op.place)}) takes "
            f"{microseconds(cost_ns)}{over}{each}."
        )
        text += "" if totals.is_serial else f" The main cause: {_reason(totals, total)}."
        yield Finding("op", cost_ns, text, totals.worst(total.tasks), f"{op.name}=free")


def _remote_waits(totals: Totals) -> float:
    """On the critical path, in a step."""
    return float(totals.critical_share[totals.critical[:, State.COMMUNICATION] > 0].sum())


def _communication(totals: Totals) -> Iterator[Finding]:
    if not totals.is_serial and (cost_ns := totals.communication_ns):
        count, on_path = _remote_waits(totals), totals.critical[:, State.COMMUNICATION]
        text = (
            f"Communication takes {microseconds(cost_ns)} of the critical path: {count:.0f} "
            f"waits, at {microseconds(cost_ns / count)} each. Work hides "
            f"{totals.overlap().byte_hidden_share:.0%} of the average byte's time from its put."
        )
        remedy = None if totals.timeline.manifest.shared_gpu else "link=free"
        yield Finding("communication", cost_ns, text, int(on_path.argmax()), remedy)


def _handoffs(totals: Totals) -> Iterator[Finding]:
    on_path = totals.critical[:, State.HANDOFF]
    if not totals.is_serial and (cost_ns := float(on_path.sum())):
        count = totals.critical_share.sum() - _remote_waits(totals)
        text = (
            f"Hand-offs take {microseconds(cost_ns)} of the critical path: {count:.0f} of them, "
            f"at {microseconds(cost_ns / count)} each."
        )
        yield Finding("hand-offs", cost_ns, text, int(on_path.argmax()), "handoffs=free")


def findings(totals: Totals) -> list[Finding]:
    """Slow tasks come first, being faults rather than the price of a design. Then by cost."""
    if totals.hung:
        return []
    slow = list(_slow_tasks(totals))
    general = [*_costly_ops(totals, slow), *_handoffs(totals), *_communication(totals)]
    return [*slow, *sorted(general, key=lambda finding: -finding.cost_ns)][:_SHOWN]
