"""What an edit of a spec changed, in its text and in its simulated step."""

import difflib
from itertools import zip_longest
from pathlib import PurePath

from mpkspec.trace.format import Manifest
from mpkspec.trace.totals import Totals
from mpkspec.trace.views import tables
from mpkspec.trace.views.sentences import microseconds

_OPS_LISTED, _LEAST_CHANGE_US = 3, 0.05


def changed_lines(before: Manifest, after: Manifest) -> list[str]:
    """Each begins with `-` or `+`, and then cites its place."""
    changes = []
    for pair in zip_longest(before.sources, after.sources):
        texts = [source.text.split("\n") if source else [] for source in pair]
        for tag, *ends in difflib.SequenceMatcher(None, *texts).get_opcodes():
            for sign, source, lines, (first, end) in zip(
                "-+", pair, texts, (ends[:2], ends[2:]), strict=True
            ):
                changes += [
                    f"{sign} {PurePath(source.name).name}:{number + 1}  {lines[number].strip()}"
                    for number in range(first, end)
                    if tag != "equal" and lines[number].strip()
                ]
    return changes


def effect_text(before: Totals, after: Totals) -> str:
    change = after.step_ns / before.step_ns - 1
    steps = f"{microseconds(before.step_ns)} → {microseconds(after.step_ns)} ({change:+z.1%})"
    rows = tables.compare(after, before).as_json()[:_OPS_LISTED]
    ops = [
        f"{row['op']} {row['change_us']:+,.1f}"
        for row in rows
        if abs(row["change_us"]) >= _LEAST_CHANGE_US
    ]
    return f"{steps}: {', '.join(ops)}" if ops else steps
