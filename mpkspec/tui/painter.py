"""Turns a window on a step into rows of styled text."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from rich.segment import Segment
from rich.style import Style

from mpkspec.ir.values import Array
from mpkspec.trace.lanes import COLOURS, Lanes
from mpkspec.trace.step import State
from mpkspec.tui.look import GLYPHS, HEIGHTS, Palette

GUTTER = 9
_TICK_COLUMNS = 12  # at least, between the ruler's marks
_SHORTEST_LABEL = 3
_LEAST_RUNNING = 0.04  # of a row of several SMs, for its cell to be drawn as running

# A cell's look is an op's colour or one of these, plus perhaps _REVERSED.
_MUTED, _ALERT, _FAINT, _INK, _SELECTED, _REVERSED = range(COLOURS, COLOURS + 6)
_STALLS = [State.WAITING, State.HANDOFF, State.IDLE]

Row = list[Segment]


def _runs(numbers: Array) -> list[tuple[int, int]]:
    edges = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    return list(itertools.pairwise([0, *edges.tolist(), len(numbers)]))


@dataclass(frozen=True)
class Painter:
    lanes: Lanes
    palette: Palette
    background: Style
    edges_ns: Array  # of the columns
    row_edges: Array  # SMs
    selected: int | None
    shows_critical: bool

    @cached_property
    def _styles(self) -> list[Style]:
        palette = self.palette
        colours = (*palette.ops, palette.muted, palette.alert, palette.faint, palette.ink)
        looks = [*(Style(color=c) for c in colours), Style(color=palette.ink, underline=True)]
        return [self.background + s + Style(reverse=r) for r in (False, True) for s in looks]

    def _text(self, words: str, look: int = _MUTED) -> Segment:
        return Segment(words, self._styles[look])

    def ruler(self) -> Row:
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
        return [self._text("SM \\ µs ".rjust(GUTTER) + line)]

    def minimap(self) -> Row:
        """Where the window lies in the step."""
        columns = len(self.edges_ns) - 1
        first, last = self.edges_ns[[0, -1]] * columns / self.lanes.step.length_ns
        first = min(int(first), columns - 1)
        shown = max(1, min(columns, round(last)) - first)
        return [
            self._text("step ".rjust(GUTTER)),
            self._text("─" * first, _FAINT),
            self._text("━" * shown, _INK),
            self._text("─" * (columns - first - shown), _FAINT),
        ]

    def _gutter(self, first: int, end: int) -> Segment:
        """`>` marks the selected task's SM, and `!` that of the producer to blame."""
        step, mark = self.lanes.step, " "
        if self.selected is not None:
            sm = step.timeline.tasks.sm
            if step.has_producer[self.selected] and first <= sm[step.blamed[self.selected]] < end:
                mark = "!"
            if first <= sm[self.selected] < end:
                mark = ">"
        name = str(first) if end == first + 1 else f"{first}-{end - 1}"
        return self._text(f"{mark}{name:>{GUTTER - 2}} "[-GUTTER:], _MUTED if mark == " " else _INK)

    def _cells(self) -> tuple[Array, Array]:
        """[rows, columns] of glyphs, and of looks."""
        cells = self.lanes.cells(self.row_edges, self.edges_ns)
        alone = np.diff(self.row_edges)[:, None] == 1
        working, starved = cells.states[..., State.WORKING], cells.states[..., State.STARVED]
        stalls, running = cells.states[..., _STALLS], working + starved
        runs = running >= np.where(alone, stalls.max(axis=2), _LEAST_RUNNING)
        height = np.where(alone, 1, np.minimum(running, 1))
        bars = np.array([*HEIGHTS, HEIGHTS[-1]])[(height * len(HEIGHTS)).astype(int)]
        bars[(starved > working) & (height >= 0.4)] = GLYPHS[State.STARVED]
        stall = stalls.argmax(axis=2)
        glyphs = np.where(runs, bars, np.array([GLYPHS[state] for state in _STALLS])[stall])
        looks = np.where(runs, cells.colour, np.array([_MUTED, _ALERT, _MUTED])[stall])
        if self.shows_critical:
            glyphs, looks = np.where(runs, HEIGHTS[0], " "), np.full_like(looks, _FAINT)
            for row, handoff, run, colour in self.lanes.critical_path(
                self.row_edges, self.edges_ns
            ):
                glyphs[row, handoff], looks[row, handoff] = GLYPHS[State.HANDOFF], _ALERT
                glyphs[row, run], looks[row, run] = HEIGHTS[-1], colour
        return glyphs, looks

    def _label(self, glyphs: Array, looks: Array, tasks: Array) -> None:
        """Writes each op's name on those of its bars that have room."""
        bars = np.where(glyphs == HEIGHTS[-1], tasks, -1)
        for at, end in _runs(bars):
            if end - at >= _SHORTEST_LABEL and bars[at] >= 0:
                name = self.lanes.step.timeline.op_of(bars[at]).name[: end - at]
                glyphs[at : at + len(name)] = [c if " " <= c <= "~" else "?" for c in name]
                looks[at : at + len(name)] += _REVERSED

    def _highlight(self, looks: Array, task: int) -> None:
        step = self.lanes.step
        first, last = np.searchsorted(self.edges_ns, [step.free[task], step.ended[task]])
        own = looks[max(first - 1, 0) : last]
        own[:] = _SELECTED + _REVERSED * (own >= _REVERSED)

    def lanes_rows(self) -> list[Row]:
        middles_ns = (self.edges_ns[:-1] + self.edges_ns[1:]) / 2
        tasks, rows = self.lanes.tasks_at(self.row_edges[:-1], middles_ns), []
        sms = itertools.pairwise(self.row_edges.tolist())
        for (first, end), glyphs, looks, own in zip(sms, *self._cells(), tasks, strict=True):
            if end == first + 1:
                self._label(glyphs, looks, own)
            task = self.selected
            if task is not None and first <= self.lanes.step.timeline.tasks.sm[task] < end:
                self._highlight(looks, task)
            line, styles = "".join(glyphs.tolist()), [self._styles[n] for n in looks.tolist()]
            segments = (Segment(line[at:until], styles[at]) for at, until in _runs(looks))
            rows.append([self._gutter(first, end), *segments])
        return rows
