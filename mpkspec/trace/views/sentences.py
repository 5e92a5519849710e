"""What the report, the viewer and the pictures say in the same words."""

from mpkspec.errors import format_bytes
from mpkspec.ir.bucket import ROUNDS
from mpkspec.trace.format import Timeline
from mpkspec.trace.hang import explain_hang
from mpkspec.trace.totals import Totals

NO_TOTALS = "This step never ended, so it has no totals. The timeline shows how far it got."


def microseconds(ns: float) -> str:
    return f"{ns / 1e3:,.1f} µs"


def hang_lines(timeline: Timeline) -> list[str]:
    hang = timeline.hang
    return (
        list(explain_hang(hang, timeline.tasks, timeline.events, timeline.describe)) if hang else []
    )


def headline(totals: Totals) -> str:
    timeline, count = totals.timeline, len(totals.steps)
    steps = f"mean of {count} {timeline.kind.name} steps"
    if count == 1:
        steps = f"{timeline.kind.name} step {totals.steps[0] + 1} of {len(timeline.steps)}"
    floor = totals.floor_ns
    ratio = f", {totals.step_ns / floor:.2f} x its floor of {microseconds(floor)}" if floor else ""
    where = f"{timeline.name_sms()}, {totals.context:,.0f} cached tokens"
    where += f"; {totals.contents}" * (timeline.kind.rows > 1)
    length = "a step that hung" if totals.hung else f"{microseconds(totals.step_ns)} a step"
    return f"{length}{ratio} ({steps}; {where})"


def break_even_text(*pair: Totals) -> str:
    """Empty unless one of the two is a round of speculative decoding and the other is not."""
    step_ns = {totals.timeline.kind.name in ROUNDS: totals.step_ns for totals in pair}
    if len(step_ns) == 1:
        return ""
    return f"Drafting breaks even at {step_ns[True] / step_ns[False]:.2f} tokens a round."


def holds_text(totals: Totals) -> str:
    subject = "the step" if len(totals.steps) == 1 else "the mean step"
    return f"{subject} holds {totals.contents}"


def flops_text(totals: Totals) -> str:
    flops = float(totals.flops.sum()) / totals.timeline.manifest.gpus
    return (
        f"Its matmuls and attention come to {flops / 1e9:,.1f} GFLOP, at "
        f"{flops / totals.step_ns / 1e3:,.1f} TFLOP/s."
    )


def exchanges_text(totals: Totals) -> str:
    overlap = totals.overlap()
    text = (
        f"From first put to last receiver, {len(totals.exchanges)} exchanges take "
        f"{microseconds(overlap.window_ns)}, of which {microseconds(overlap.exposed_ns)} are "
        f"exposed. Work hides {overlap.hidden_share:.0%}, or {overlap.byte_hidden_share:.0%} "
        f"for the average byte. A rank puts {format_bytes(overlap.bytes)}."
    )
    return text + " On the CPU tasks take turns, so nothing truly overlaps." * totals.is_serial
