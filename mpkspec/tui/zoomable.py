"""A widget whose rows lie along an axis of time, with a window on it to zoom and to pan."""

import math
from typing import ClassVar

import numpy as np
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Offset
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from mpkspec.ir.values import Array
from mpkspec.tui.look import DARK, Palette

_NARROWEST_NS = 200
_ZOOM, _WHEEL_ZOOM, _PAN = 1.6, 1.25, 0.2
_FIT_MARGIN = 0.35
_TICK_COLUMNS = 12  # at least, between the ruler's marks


def ruler(edges_ns: Array, unit_ns: int) -> str:
    """For columns with these edges."""
    start_ns, column_ns = edges_ns[0], edges_ns[1] - edges_ns[0]
    scale = 10 ** math.floor(math.log10(column_ns * _TICK_COLUMNS))
    tick_ns = next(n * scale for n in (1, 2, 5, 10) if n * scale >= column_ns * _TICK_COLUMNS)
    digits = max(0, round(math.log10(unit_ns)) - math.floor(math.log10(tick_ns)))
    line = ""
    for tick in range(math.ceil(start_ns / tick_ns), math.ceil(edges_ns[-1] / tick_ns)):
        label = f"▏{tick * tick_ns / unit_ns:,.{digits}f}"
        column = int((tick * tick_ns - start_ns) / column_ns)
        if column + len(label) < len(edges_ns) and column >= len(line):
            line = line.ljust(column) + label
    return line


def window_in_whole(edges_ns: Array, length_ns: int) -> tuple[str, str, str]:
    """A line as long as the window's columns: before the window, the window, and after it."""
    columns = len(edges_ns) - 1
    first, last = edges_ns[[0, -1]] * columns / length_ns
    first = min(int(first), columns - 1)
    shown = max(1, min(columns, round(last)) - first)
    return "─" * first, "━" * shown, "─" * (columns - first - shown)


class Zoomable(Widget, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("w,plus,equals_sign", "zoom(1)"),
        Binding("s,minus", "zoom(-1)"),
        Binding("a,left", "pan(-1)"),
        Binding("d,right", "pan(1)"),
        Binding("0,home", "whole"),
    ]

    class Selected(Message):
        pass

    def __init__(self) -> None:
        super().__init__()
        self.palette = DARK
        self.start_ns, self.span_ns, self.first_row = 0.0, math.inf, 0
        self._strips: list[Strip] | None = None
        self._grabbed: tuple[Offset, float, int] | None = None
        self._dragged = False

    # ---- What a subclass gives

    @property
    def length_ns(self) -> int:
        raise NotImplementedError

    @property
    def _gutter(self) -> int:
        """The columns left of the axis."""
        raise NotImplementedError

    @property
    def _hidden_rows(self) -> int:
        """How far the rows can scroll."""
        raise NotImplementedError

    @property
    def _selected_ns(self) -> float | None:
        raise NotImplementedError

    def paint(self) -> list[Strip]:
        raise NotImplementedError

    def _click(self, y: int, at_ns: float) -> None:
        raise NotImplementedError

    # ---- Drawing

    @property
    def _columns(self) -> int:
        return max(1, self.size.width - self._gutter)

    @property
    def edges_ns(self) -> Array:
        return np.linspace(self.start_ns, self.start_ns + self.span_ns, self._columns + 1)

    def render_line(self, y: int) -> Strip:
        self._strips = self._strips or self.paint()
        strip = self._strips[y] if y < len(self._strips) else Strip([])
        return strip.adjust_cell_length(self.size.width, self.rich_style)

    def redraw(self) -> None:
        self.span_ns = min(max(self.span_ns, _NARROWEST_NS), self.length_ns)
        self.start_ns = min(max(self.start_ns, 0), self.length_ns - self.span_ns)
        self.first_row = min(max(self.first_row, 0), self._hidden_rows)
        self._strips = None
        self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def set_palette(self, palette: Palette) -> None:
        self.palette = palette
        self.redraw()

    # ---- Moving about

    def frame(self, start_ns: float, end_ns: float, margin: float = _FIT_MARGIN) -> None:
        span_ns = end_ns - start_ns
        self.start_ns, self.span_ns = start_ns - margin * span_ns, (1 + 2 * margin) * span_ns
        self.redraw()

    def zoom(self, factor: float, about_ns: float) -> None:
        share = (about_ns - self.start_ns) / self.span_ns
        self.span_ns = max(self.span_ns / factor, _NARROWEST_NS)
        self.start_ns = about_ns - share * self.span_ns
        self.redraw()

    def _reveal_row(self, row: int, rows: int) -> None:
        """Scrolls `row` among the `rows` in view: by one if that is enough, else to the middle."""
        if not self.first_row <= row < self.first_row + rows:
            nearest = row if row < self.first_row else row - rows + 1
            self.first_row = nearest if abs(nearest - self.first_row) == 1 else row - rows // 2

    @property
    def _focus_ns(self) -> float:
        """The selection if it is in view, and else the middle."""
        at_ns = self._selected_ns
        if at_ns is not None and 0 <= at_ns - self.start_ns <= self.span_ns:
            return at_ns
        return self.start_ns + self.span_ns / 2

    def action_zoom(self, direction: int) -> None:
        self.zoom(_ZOOM**direction, self._focus_ns)

    def action_pan(self, direction: int) -> None:
        self.start_ns += direction * _PAN * self.span_ns
        self.redraw()

    def action_whole(self) -> None:
        self.frame(0, self.length_ns)

    # ---- The mouse

    def _time_at(self, x: int) -> float:
        return self.start_ns + (max(0, x - self._gutter) + 0.5) * self.span_ns / self._columns

    def on_mouse_scroll_up(self, event: events.MouseEvent) -> None:
        self.zoom(_WHEEL_ZOOM, self._time_at(event.x))

    def on_mouse_scroll_down(self, event: events.MouseEvent) -> None:
        self.zoom(1 / _WHEEL_ZOOM, self._time_at(event.x))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._grabbed, self._dragged = (event.offset, self.start_ns, self.first_row), False
        self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._grabbed and (moved := event.offset - self._grabbed[0]):
            self._dragged = True
            self.start_ns = self._grabbed[1] - moved.x * self.span_ns / self._columns
            self.first_row = self._grabbed[2] - moved.y
            self.redraw()

    def on_mouse_up(self, event: events.MouseUp) -> None:
        self.release_mouse()
        clicked, self._grabbed = self._grabbed and not self._dragged, None
        if clicked and event.y == len(self._strips or self.paint()) - 1:  # the map
            share = (event.x - self._gutter + 0.5) / self._columns
            self.start_ns = share * self.length_ns - self.span_ns / 2
            self.redraw()
        elif clicked:
            self._click(event.y, self._time_at(event.x))
