"""What an edit of a spec changed, in its text and in its simulated step."""

from mpkspec.trace.analysis.differences import differences
from mpkspec.trace.totals import Totals
from mpkspec.trace.views import tables
from mpkspec.trace.views.sentences import break_even_text, microseconds

_OPS_LISTED, _LEAST_CHANGE_US = 3, 0.05


def changed_lines(before: Totals, after: Totals, most: int) -> list[str]:
    """The spec's and the settings' lines, each after `-` or `+`. It counts those past `most`."""
    lines = differences(after.timeline, before.timeline)
    edits = (line for line in lines if line[0] in "-+" and not line.startswith(("--- ", "+++ ")))
    changes = [f"{line[0]} {line[1:].strip()}" for line in edits if line[1:].strip()]
    if (more := len(changes) - most) > 1:
        changes[most:] = [f"and {more} more lines"]
    return changes


def effect_text(before: Totals, after: Totals) -> str:
    steps = f"{microseconds(before.step_ns)} → {microseconds(after.step_ns)}"
    if break_even := break_even_text(before, after):
        return f"{steps}. {break_even}"
    steps += f" ({after.step_ns / before.step_ns - 1:+z.1%})"
    rows = tables.compare(after, before).as_json()[:_OPS_LISTED]
    ops = [
        f"{row['op']} {row['change_us']:+,.1f}"
        for row in rows
        if abs(row["change_us"]) >= _LEAST_CHANGE_US
    ]
    return f"{steps}: {', '.join(ops)}" if ops else steps
