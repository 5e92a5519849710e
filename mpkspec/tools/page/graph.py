"""Lays out one layer's ops for the page: a row for each wave, and an arrow for each value read."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import groupby

from mpkspec.trace.format import Op
from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.drawing import choose_layer, heat
from mpkspec.trace.views.sentences import microseconds

BOX_WIDTH, BOX_HEIGHT = 290, 58  # px
_GAP_X, _GAP_Y, _MARGIN = 24, 30, 8
_ARC_STEP, _ARC_ROOM = 22, 130  # an arrow that skips waves goes round the right of the boxes
_LONGEST_NAME = 30


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    name: str
    lines: tuple[str, ...]
    tip: str
    fill: str
    task: int


@dataclass(frozen=True)
class Picture:
    layer: int | None
    width: int
    height: int
    boxes: list[Box]
    arrows: list[tuple[str, bool]]  # an SVG path, and whether it skips waves


def _lost_by_op(totals: Totals) -> dict[Hashable, tuple[float, str]]:
    """For each fold, its time in the ledger and its largest cause."""
    lost = ledger(totals)
    entries = (entry for account in (lost.accounts if lost else ()) for entry in account.entries)
    sums: dict[Hashable, tuple[float, str]] = {}
    for entry in sorted(entries, key=lambda entry: -entry.ns):
        ns, cause = sums.get(entry.op.fold_key, (0, entry.cause.label))
        sums[entry.op.fold_key] = ns + entry.ns, cause
    return sums


def _arrow(tail: Box, head: Box, right: float) -> tuple[str, bool]:
    waves = round((head.y - tail.y) / (BOX_HEIGHT + _GAP_Y))
    if waves == 1:
        x1, x2, y1 = tail.x + BOX_WIDTH / 2, head.x + BOX_WIDTH / 2, tail.y + BOX_HEIGHT
        return f"M{x1},{y1} L{x2 + (x1 - x2) / 4},{head.y}", False
    y1, y2 = tail.y + BOX_HEIGHT / 2, head.y + BOX_HEIGHT / 2
    x = right + min(_ARC_STEP * waves, _ARC_ROOM)
    return f"M{tail.x + BOX_WIDTH},{y1} C{x},{y1} {x},{y2} {head.x + BOX_WIDTH},{y2}", True


def _shown(ops: tuple[Op, ...], layer: int | None) -> dict[int, int]:
    """For each op that is drawn, the one that stands for it. A route's experts share a box."""
    firsts: dict[Hashable, int] = {}
    return {
        number: firsts.setdefault((op.fold_key, op.wave), number)
        for number, op in enumerate(ops)
        if op.layer == layer
    }


def layer_picture(totals: Totals) -> Picture:
    timeline, manifest = totals.timeline, totals.timeline.manifest
    ops, layer, lost = manifest.ops, choose_layer(timeline, None), _lost_by_op(totals)
    most_ns = max((ns for ns, _ in lost.values()), default=1)
    shown = _shown(ops, layer)
    numbers = sorted(set(shown.values()), key=lambda number: (ops[number].wave, number))
    waves = [list(own) for _, own in groupby(numbers, lambda number: ops[number].wave)]
    widest, boxes = max(map(len, waves)), {}
    for row, wave in enumerate(waves):
        for column, number in enumerate(wave):
            op, task = ops[number], timeline.tasks.of_op(number).start
            total, (ns, cause) = totals.folds[timeline.fold[task]], lost.get(op.fold_key, (0, ""))
            each = f", {microseconds(total.cost_ns / total.times)}" * (not totals.hung)
            loses = f"loses {microseconds(ns / total.times)}, most to {cause}" * bool(cause)
            boxes[number] = Box(
                x=_MARGIN + (column + (widest - len(wave)) / 2) * (BOX_WIDTH + _GAP_X),
                y=_MARGIN + row * (BOX_HEIGHT + _GAP_Y),
                name=op.name if len(op.name) <= _LONGEST_NAME else f"{op.name[:_LONGEST_NAME]}…",
                lines=(manifest.cite(op.place) + each, loses),
                tip="\n".join(f"{m.name} = {m.op} [{m.size}]" for m in op.members),
                fill=heat(ns / most_ns),
                task=task,
            )
    reads = {
        (shown[region.producer], box): None
        for number, box in shown.items()
        for region in ops[number].regions
        if region.producer in shown and shown[region.producer] != box
    }
    right = _MARGIN + widest * (BOX_WIDTH + _GAP_X) - _GAP_X
    arrows = [_arrow(boxes[tail], boxes[head], right) for tail, head in reads]
    height = 2 * _MARGIN + len(waves) * (BOX_HEIGHT + _GAP_Y) - _GAP_Y
    return Picture(layer, right + _ARC_ROOM, height, list(boxes.values()), arrows)
