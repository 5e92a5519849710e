"""The whole run: a row for each request, and the steps beneath them."""

from functools import cache
from typing import ClassVar

import numpy as np
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.strip import Strip

from mpkspec.ir.values import Array
from mpkspec.trace.format import Timeline
from mpkspec.trace.run.requests import Histories, History, Phase
from mpkspec.trace.run.steps import STEP, time_before
from mpkspec.tui.look import HEIGHTS, Palette
from mpkspec.tui.painter import runs
from mpkspec.tui.zoomable import Zoomable, ruler, window_in_whole

GUTTER = 16
_OTHER_ROWS = 5  # the ruler, three for the steps, and the map
_GLYPHS = {
    Phase.QUEUED: "·",
    Phase.WAITING: "░",
    Phase.PROMPT: "▇",
    Phase.DECODING: "━",
    Phase.PREEMPTED: "x",
}
_HIT, _CUT, _TIMED, _UNTIMED, CURSOR = "◆", "!", "▇", "░", "▲"


@cache
def _style(background: Style, colour: str, reverse: bool) -> Style:
    return background + Style(color=colour, reverse=reverse)


@cache
def _colours(palette: Palette) -> dict[str, str]:
    """By glyph."""
    phases = palette.muted, palette.op(6), palette.op(4), palette.op(0), palette.alert
    marks = {_HIT: palette.op(5), _CUT: palette.alert, " ": palette.muted}
    return dict(zip(_GLYPHS.values(), phases, strict=True)) | marks


def phase_entries(palette: Palette) -> list[Text]:
    names = {glyph: phase.name.lower() for phase, glyph in _GLYPHS.items()}
    names |= {_HIT: "cache hit", _CUT: "cut short"}
    colours = _colours(palette)
    return [Text.assemble((glyph, colours[glyph]), f" {name}") for glyph, name in names.items()]


class OpenStep(Message):
    """Asks for a step to be shown in the timeline."""

    def __init__(self, timeline: Timeline, index: int) -> None:
        super().__init__()
        self.timeline, self.index = timeline, index


class RunView(Zoomable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "row(-1)"),
        Binding("down", "row(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("comma,left_square_bracket", "step(-1)"),
        Binding("full_stop,right_square_bracket", "step(1)"),
        Binding("n", "slowest(1)"),
        Binding("N", "slowest(-1)"),
        Binding("f", "fit"),
        Binding("enter", "open"),
    ]

    def __init__(self, histories: Histories) -> None:
        super().__init__()
        self.histories, self.run = histories, histories.run
        self.row = next(iter(histories.slowest_first), 0)
        self.step, self._background = self._telling_step(), Style()

    @property
    def history(self) -> History:
        return self.histories.all[self.row]

    # ---- Drawing

    @property
    def length_ns(self) -> int:
        return self.run.length_ns

    @property
    def _gutter(self) -> int:
        return GUTTER

    @property
    def _rows(self) -> int:
        return min(max(1, self.size.height - _OTHER_ROWS), len(self.histories.all))

    @property
    def _hidden_rows(self) -> int:
        return len(self.histories.all) - self._rows

    @property
    def _selected_ns(self) -> float:
        return float(self.run.start_ns[self.step] + self.run.end_ns[self.step]) / 2

    def _text(self, words: str, colour: str, reverse: bool = False) -> Segment:
        return Segment(words, _style(self._background, colour, reverse))

    def _label(self, words: str) -> Segment:
        return self._text(f"{words} ".rjust(GUTTER), self.palette.muted)

    def _mark(self, glyphs: Array, at_ns: float, glyph: str) -> None:
        if 0 <= (share := (at_ns - self.start_ns) / self.span_ns) <= 1:
            glyphs[min(int(share * len(glyphs)), len(glyphs) - 1)] = glyph

    def _request_row(self, row: int, edges_ns: Array) -> list[Segment]:
        history, colours = self.histories.all[row], _colours(self.palette)
        spent = history.spent(edges_ns)
        # A prompt or a preemption shows however short it is.
        rare = [Phase.PROMPT, Phase.PREEMPTED]
        phases = np.select([spent[phase] > 0 for phase in rare], rare, spent.argmax(axis=0))
        glyphs = np.where(spent.any(axis=0), np.array([*_GLYPHS.values()])[phases], " ")
        for step, _ in history.cache_hits:
            self._mark(glyphs, self.run.start_ns[step] - self.span_ns / len(glyphs), _HIT)
        if history.ending in ("cancelled", "failed"):
            self._mark(glyphs, history.span_ns[1], _CUT)
        wait_ns, is_selected = history.first_token_ns, row == self.row
        wait = "" if wait_ns is None else f"{wait_ns / 1e6:,.{int(wait_ns < 1e8)}f}"
        name = f"{'>' if is_selected else ' '}{history.number:>6} {wait:>7}"[1 - GUTTER :]
        colour = self.palette.ink if is_selected else self.palette.muted
        line = "".join(glyphs.tolist())
        bars = (self._text(line[at:end], colours[line[at]]) for at, end in runs(glyphs))
        return [self._text(name, colour, is_selected), self._text(" ", colour), *bars]

    def _step_rows(self, edges_ns: Array) -> list[list[Segment]]:
        """A column has the most that any of its steps held."""
        run, palette, rows = self.run, self.palette, []
        firsts = np.searchsorted(run.end_ns, edges_ns[:-1], side="right")
        ends = np.searchsorted(run.start_ns, edges_ns[1:])
        for name, counts, phase in (
            ("prompt", run.prompt_rows, Phase.PROMPT),
            ("decoding", run.decoding, Phase.DECODING),
        ):
            most = np.array([counts[a:b].max(initial=0) for a, b in zip(firsts, ends, strict=True)])
            heights = np.ceil(most / max(1, counts.max()) * len(HEIGHTS)).astype(int)
            bars = "".join(np.array([" ", *HEIGHTS])[heights].tolist())
            colour = _colours(palette)[_GLYPHS[phase]]
            rows.append([self._label(f"{name} ≤{counts.max():,}"), self._text(bars, colour)])
        is_timed = run.timed >= 0
        timed_ns = np.diff(time_before(run.start_ns[is_timed], run.end_ns[is_timed], edges_ns))
        glyphs = np.select([timed_ns > 0, firsts < ends], [_TIMED, _UNTIMED], " ")
        self._mark(glyphs, self._selected_ns, CURSOR)
        # Where a step has a few columns, it differs in shade from its neighbours.
        is_wide = ends[-1] - firsts[0] < len(glyphs)
        shades = np.where(glyphs == CURSOR, 2, firsts % 2 * is_wide)
        line, colours = "".join(glyphs.tolist()), (palette.muted, palette.faint, palette.ink)
        steps = (self._text(line[at:end], colours[shades[at]]) for at, end in runs(shades))
        return [*rows, [self._label("steps"), *steps]]

    def paint(self) -> list[Strip]:
        edges_ns, palette, self._background = self.edges_ns, self.palette, self.rich_style
        before, window, after = window_in_whole(edges_ns, self.length_ns)
        # A tab that comes back is painted before it is told its size.
        first = min(self.first_row, self._hidden_rows)
        shown = range(first, first + self._rows)
        rows = [
            [self._label("request TTFT ms"), self._text(ruler(edges_ns, 10**6), palette.muted)],
            *(self._request_row(row, edges_ns) for row in shown),
            *self._step_rows(edges_ns),
            [
                self._label("run"),
                self._text(before, palette.faint),
                self._text(window, palette.ink),
                self._text(after, palette.faint),
            ],
        ]
        return list(map(Strip, rows))

    # ---- Moving about

    def _telling_step(self) -> int:
        """The longest step of the request's prefill, or else its first step."""
        history, run = self.history, self.run
        if len(steps := history.chunks[history.is_before_first_token, STEP]):
            return int(steps[(run.end_ns - run.start_ns)[steps].argmax()])
        has_steps = len(history.chunks)
        return int(history.chunks[0, STEP]) if has_steps else run.step_at(history.span_ns[0])

    def select(self, row: int, step: int | None = None) -> None:
        """Also brings both into view."""
        self.row = min(max(row, 0), len(self.histories.all) - 1)
        self.step = self._telling_step() if step is None else min(max(step, 0), len(self.run) - 1)
        self._reveal_row(self.row, self._rows)
        start_ns, end_ns = self.run.start_ns[self.step], self.run.end_ns[self.step]
        if end_ns < self.start_ns or start_ns > self.start_ns + self.span_ns:
            self.start_ns = self._selected_ns - self.span_ns / 2
        self.redraw()
        self.post_message(self.Selected())

    def on_resize(self) -> None:
        self._reveal_row(self.row, self._rows)  # the base class then redraws

    def _click(self, y: int, at_ns: float) -> None:
        row = self.first_row + y - 1 if 1 <= y <= self._rows else self.row
        self.select(row, self.run.step_at(at_ns))

    def action_row(self, rows: int) -> None:
        self.select(self.row + rows)

    def action_page(self, pages: int) -> None:
        self.select(self.row + pages * self._rows)

    def action_step(self, steps: int) -> None:
        self.select(self.row, self.step + steps)

    def action_slowest(self, direction: int) -> None:
        if order := self.histories.slowest_first:
            at = order.index(self.row) + direction if self.row in order else 0
            self.select(order[at % len(order)])

    def action_fit(self) -> None:
        history = self.history
        self.frame(*(history.span_ns if history.queued_ns is None else history.wait_ns), 0.1)

    def action_open(self) -> None:
        run, step = self.run, self.run.most_alike(self.step)
        if step != self.step:
            instead = (
                "" if step is None else f"\nThis is step {run.number[step] + 1:,}, most like it."
            )
            self.notify(f"The trace has no times for step {run.number[self.step] + 1:,}.{instead}")
        if step is not None:
            self.post_message(OpenStep(run.timeline(step), int(run.timed[step])))
