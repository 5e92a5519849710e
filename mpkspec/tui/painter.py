"""Turns a window on a step into rows of styled text."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.segment import Segment
from rich.style import Style

from mpkspec.ir.values import Array
from mpkspec.trace.lanes import Cells, Lanes
from mpkspec.trace.step import State
from mpkspec.tui.look import GLYPHS, HEIGHTS, Palette, style

GUTTER = 9
_TICK_COLUMNS = 12  # at least, between the ruler's marks
_SHORTEST_LABEL = 3
_LEAST_RUNNING = 0.04  # of a row of several SMs, for its cell to be drawn as running

Row = list[tuple[str, Style]]  # a character and its style for each column


def _segments(row: Row) -> list[Segment]:
    runs = itertools.groupby(row, lambda cell: id(cell[1]))
    return [
        Segment("".join(c for c, _ in cells), cells[0][1])
        for cells in (list(run) for _, run in runs)
    ]


@dataclass(frozen=True)
class Painter:
    lanes: Lanes
    palette: Palette
    edges_ns: Array  # of the columns
    row_edges: Array  # SMs
    selected: int | None
    shows_critical: bool

    def _text(self, words: str, colour: str | None = None) -> Row:
        return [(character, style(colour or self.palette.muted)) for character in words]

    def ruler(self) -> list[Segment]:
        start_ns, column_ns = self.edges_ns[0], self.edges_ns[1] - self.edges_ns[0]
        scale = 10 ** math.floor(math.log10(column_ns * _TICK_COLUMNS))
        tick_ns = next(n * scale for n in (1, 2, 5, 10) if n * scale >= column_ns * _TICK_COLUMNS)
        digits = max(0, 3 - math.floor(math.log10(tick_ns)))
        line = ""
        for tick in range(math.ceil(start_ns / tick_ns), math.ceil(self.edges_ns[-1] / tick_ns)):
            label = f"▏{tick * tick_ns / 1e3:,.{digits}f}"
            column = int((tick * tick_ns - start_ns) / column_ns)
            if column + len(label) < len(self.edges_ns):
                line = line.ljust(column) + label
        return _segments(self._text("SM \\ µs ".rjust(GUTTER) + line))

    def minimap(self) -> list[Segment]:
        """Where the window lies in the step."""
        columns = len(self.edges_ns) - 1
        first, last = self.edges_ns[[0, -1]] * columns / self.lanes.step.length_ns
        first = min(int(first), columns - 1)
        shown = max(1, min(columns, round(last)) - first)
        faint, ink = self.palette.faint, self.palette.ink
        line = self._text("─" * first, faint) + self._text("━" * shown, ink)
        return _segments(
            self._text("step ".rjust(GUTTER))
            + line
            + self._text("─" * (columns - first - shown), faint)
        )

    def _gutter(self, first: int, end: int) -> Row:
        step, mark = self.lanes.step, " "
        if self.selected is not None:
            sm = step.timeline.tasks.sm
            if step.has_producer[self.selected] and first <= sm[step.blamed[self.selected]] < end:
                mark = "!"
            if first <= sm[self.selected] < end:
                mark = ">"
        name = str(first) if end == first + 1 else f"{first}-{end - 1}"
        return self._text(
            f"{mark}{name:>{GUTTER - 2}} "[-GUTTER:], None if mark == " " else self.palette.ink
        )

    def _cells(self, cells: Cells, row: int, sms: int) -> Row:
        palette, shares = self.palette, cells.states[row]
        working, starved = shares[:, State.WORKING], shares[:, State.STARVED]
        stalls = shares[:, [State.WAITING, State.HANDOFF, State.IDLE]]
        stall = np.array([State.WAITING, State.HANDOFF, State.IDLE])[stalls.argmax(axis=1)]
        running = working + starved
        runs = running >= (stalls.max(axis=1) if sms == 1 else _LEAST_RUNNING)
        heights = np.minimum(
            (running * len(HEIGHTS)).astype(int) + (sms == 1) * 9, len(HEIGHTS) - 1
        )
        faded = self.shows_critical & (cells.critical[row] <= 0)
        painted = []
        for at in range(len(shares)):
            if not runs[at]:
                glyph, colour = GLYPHS[stall[at]], palette.stall(stall[at])
            elif starved[at] > working[at] and heights[at] >= len(HEIGHTS) // 2:
                glyph, colour = GLYPHS[State.STARVED], palette.op(cells.colour[row, at])
            else:
                glyph, colour = HEIGHTS[heights[at]], palette.op(cells.colour[row, at])
            if faded[at]:
                glyph, colour = HEIGHTS[0] if runs[at] else " ", palette.faint
            elif (
                self.shows_critical and sms > 1
            ):  # one SM of the row, and so too small a share to see
                glyph = HEIGHTS[-1]
            painted.append((glyph, style(colour)))
        return painted

    def _label(self, row: Row, tasks: Array) -> None:
        """Writes each op's name on those of its bars that have room."""
        timeline = self.lanes.step.timeline
        bars = [
            task if cell[0] == HEIGHTS[-1] else None
            for task, cell in zip(tasks.tolist(), row, strict=True)
        ]
        at = 0
        for task, run in itertools.groupby(bars):
            width = len(list(run))
            if task is not None and width >= _SHORTEST_LABEL:
                name = "".join(c if " " <= c <= "~" else "?" for c in timeline.op_of(task).name)
                look = style(self.palette.op(timeline.fold[task]), reverse=True)
                row[at : at + min(width, len(name))] = [(c, look) for c in name[:width]]
            at += width

    def _highlight(self, row: Row, task: int) -> None:
        step = self.lanes.step
        first, last = np.searchsorted(self.edges_ns, [step.free[task], step.ended[task]])
        for at in range(max(first - 1, 0), min(last, len(row))):
            glyph, look = row[at]
            row[at] = glyph, style(self.palette.ink, reverse=bool(look.reverse), underline=True)

    def lanes_rows(self) -> Iterator[list[Segment]]:
        cells = self.lanes.cells(self.row_edges, self.edges_ns)
        tasks = self.lanes.tasks_at(
            self.row_edges[:-1], (self.edges_ns[:-1] + self.edges_ns[1:]) / 2
        )
        sm_of = self.lanes.step.timeline.tasks.sm
        for number, (first, end) in enumerate(itertools.pairwise(self.row_edges.tolist())):
            row = self._cells(cells, number, end - first)
            if end == first + 1:
                self._label(row, tasks[number])
            if self.selected is not None and first <= sm_of[self.selected] < end:
                self._highlight(row, self.selected)
            yield _segments(self._gutter(first, end) + row)
