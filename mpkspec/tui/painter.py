"""Turns a window on a step into rows of styled text."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from rich.segment import Segment
from rich.style import Style

from mpkspec.ir.values import Array
from mpkspec.trace.analysis.lanes import Lanes
from mpkspec.trace.colours import COLOURS
from mpkspec.trace.format import Manifest
from mpkspec.trace.ledger.memory import Bandwidth
from mpkspec.trace.step import State
from mpkspec.tui.look import GLYPHS, HEIGHTS, PUT, Palette
from mpkspec.tui.zoomable import ruler, window_in_whole

GUTTER = 9
_SHORTEST_LABEL = 3
_SHORTEST_MARKED = 6  # columns of a task, for its put to be marked
_LEAST_RUNNING = 0.04  # of a row of several SMs, for its cell to be drawn as running
_LEAST_BUSY = 0.5  # of memory's rate, below which it is drawn as a warning

# A cell's look is an op's colour or one of these, plus perhaps _REVERSED.
_MUTED, _ALERT, _LINK, _FAINT, _INK, _SELECTED, _REVERSED = range(COLOURS, COLOURS + 7)
_STALLS = {
    State.WAITING: _MUTED,
    State.HANDOFF: _ALERT,
    State.IDLE: _MUTED,
    State.COMMUNICATION: _LINK,
}

Row = list[Segment]


def gutter_width(manifest: Manifest) -> int:
    """With several ranks, their names come before the SMs' numbers."""
    return GUTTER + len(f"{manifest.rank_noun} 0") * (manifest.ranks > 1)


def runs(numbers: Array) -> list[tuple[int, int]]:
    edges = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    return list(itertools.pairwise([0, *edges.tolist(), len(numbers)]))


@dataclass(frozen=True)
class Painter:
    lanes: Lanes
    memory: Bandwidth | None
    palette: Palette
    background: Style
    edges_ns: Array  # of the columns
    row_edges: Array  # SMs
    selected: int | None
    shows_critical: bool

    @cached_property
    def _styles(self) -> list[Style]:
        palette = self.palette
        stalls = palette.muted, palette.alert, palette.link
        colours = (*palette.ops, *stalls, palette.faint, palette.ink)
        looks = [*(Style(color=c) for c in colours), Style(color=palette.ink, underline=True)]
        return [self.background + s + Style(reverse=r) for r in (False, True) for s in looks]

    @property
    def _gutter_width(self) -> int:
        return gutter_width(self.lanes.step.timeline.manifest)

    def _text(self, words: str, look: int = _MUTED) -> Segment:
        return Segment(words, self._styles[look])

    def _label_of_row(self, words: str) -> Segment:
        return self._text(f"{words} ".rjust(self._gutter_width))

    def ruler(self) -> Row:
        return [self._label_of_row("SM \\ µs"), self._text(ruler(self.edges_ns, 1000))]

    def layers(self) -> Row:
        """Each is marked where it begins, and numbered where there is room."""
        columns, line = len(self.edges_ns) - 1, ""
        for layer, start_ns, end_ns in self.lanes.layers:
            first, end = np.searchsorted(self.edges_ns[:-1], [start_ns, end_ns]).tolist()
            if end > first >= len(line):
                label = "▏" * bool(start_ns >= self.edges_ns[0]) + str(
                    "" if layer is None else layer
                )
                line = line.ljust(first) + label + " " * (len(label) > end - first)
        return [self._label_of_row("layer"), self._text(line[:columns], _INK)]

    def bandwidth(self) -> Row:
        """Memory's estimated rate. A full bar is that of a streaming read."""
        if not self.memory:
            return [self._label_of_row("memory"), self._text("no estimate", _FAINT)]
        shares = np.clip(self.memory.shares(self.edges_ns), 0, 1)
        bars = "".join(
            np.array(["_", *HEIGHTS])[np.rint(shares * len(HEIGHTS)).astype(int)].tolist()
        )
        looks = np.where(shares < _LEAST_BUSY, _ALERT, _MUTED)
        parts = (self._text(bars[at:end], looks[at]) for at, end in runs(looks))
        return [self._label_of_row(f"mem {shares.mean():.0%}"), *parts]

    def minimap(self) -> Row:
        """Where the window lies in the step."""
        parts = window_in_whole(self.edges_ns, self.lanes.step.length_ns)
        return [self._label_of_row("step"), *map(self._text, parts, (_FAINT, _INK, _FAINT))]

    def _rank(self, first: int, end: int) -> Row:
        """Its name on its first row in view, and a bracket down the others."""
        timeline, width = self.lanes.step.timeline, self._gutter_width - GUTTER
        if not width:
            return []
        rank, sm = divmod(first, rank_sms := timeline.tasks.rank_sms)
        if (last := (end - 1) // rank_sms) > rank:  # there are fewer rows than ranks
            return [self._text(f"{rank}-{last}".center(width), _INK + _REVERSED)]
        if sm == 0 or first == self.row_edges[0]:
            return [self._text(f"{timeline.manifest.rank_noun} {rank}", _INK + _REVERSED)]
        return [self._text("│".ljust(width) if end % rank_sms else "└".ljust(width, "─"))]

    def _gutter(self, first: int, end: int) -> Segment:
        """`>` marks the selected task's SM, and `!` that of the producer to blame."""
        step, mark = self.lanes.step, " "
        if self.selected is not None:
            sm = step.timeline.tasks.sm
            if step.has_producer[self.selected] and first <= sm[step.blamed[self.selected]] < end:
                mark = "!"
            if first <= sm[self.selected] < end:
                mark = ">"
        low, high = (sm % step.timeline.tasks.rank_sms for sm in (first, end - 1))
        name = str(low) if end == first + 1 else f"{low}-{high}"
        return self._text(f"{mark}{name:>{GUTTER - 2}} "[-GUTTER:], _MUTED if mark == " " else _INK)

    def _cells(self) -> tuple[Array, Array]:
        """[rows, columns] of glyphs, and of looks."""
        cells = self.lanes.cells(self.row_edges, self.edges_ns)
        alone = np.diff(self.row_edges)[:, None] == 1
        working, starved = cells.states[..., State.WORKING], cells.states[..., State.STARVED]
        stalls, running = cells.states[..., list(_STALLS)], working + starved
        is_running = running >= np.where(alone, stalls.max(axis=2), _LEAST_RUNNING)
        height = np.where(alone, 1, np.minimum(running, 1))
        bars = np.array([*HEIGHTS, HEIGHTS[-1]])[(height * len(HEIGHTS)).astype(int)]
        bars[(starved > working) & (height >= 0.4)] = GLYPHS[State.STARVED]
        # Only a few SMs wait on other ranks, so one is weighted as if it were its whole row.
        stalls[..., -1] *= np.diff(self.row_edges)[:, None]
        stall = stalls.argmax(axis=2)
        glyphs = np.where(is_running, bars, np.array([GLYPHS[state] for state in _STALLS])[stall])
        looks = np.where(is_running, cells.colour, np.array(list(_STALLS.values()))[stall])
        if self.shows_critical:
            glyphs, looks = np.where(is_running, HEIGHTS[0], " "), np.full_like(looks, _FAINT)
            step = self.lanes.step
            for row, held, run, task in self.lanes.critical_path(self.row_edges, self.edges_ns):
                state = State.COMMUNICATION if step.is_remote[task] else State.HANDOFF
                glyphs[row, held], looks[row, held] = GLYPHS[state], _STALLS[state]
                glyphs[row, run] = HEIGHTS[-1]
                looks[row, run] = step.timeline.colour[task]
        else:
            puts = self._puts()
            glyphs[puts], looks[puts] = PUT, _LINK
        return glyphs, looks

    def _puts(self) -> tuple[Array, Array]:
        """The rows and columns in which tasks that put end, once the zoom leaves room for marks."""
        step, tasks = self.lanes.step, self.lanes.step.timeline.senders
        run_ns, column_ns = step.ended[tasks] - step.ready[tasks], np.diff(self.edges_ns)[0]
        rows = np.searchsorted(self.row_edges, step.timeline.tasks.sm[tasks], side="right") - 1
        columns = np.searchsorted(self.edges_ns, step.ended[tasks]) - 1
        marked = (run_ns >= _SHORTEST_MARKED * column_ns) & (rows >= 0) & (columns >= 0)
        marked &= (rows < len(self.row_edges) - 1) & (columns < len(self.edges_ns) - 1)
        return rows[marked], columns[marked]

    def _label(self, glyphs: Array, looks: Array, tasks: Array) -> None:
        """Writes each op's name on those of its bars that have room."""
        bars = np.where(glyphs == HEIGHTS[-1], tasks, -1)
        for at, end in runs(bars):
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
            segments = (Segment(line[at:until], styles[at]) for at, until in runs(looks))
            rows.append([*self._rank(first, end), self._gutter(first, end), *segments])
        return rows
