"""The widget with a lane for each SM: its window, its selection, and how they are moved."""

from typing import ClassVar

import numpy as np
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Offset
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from mpkspec.ir.values import Array
from mpkspec.trace.analysis.lanes import Lanes
from mpkspec.trace.step import Step
from mpkspec.tui.look import DARK, Palette
from mpkspec.tui.painter import Painter, gutter_width

_NARROWEST_NS = 200
_ZOOM, _WHEEL_ZOOM, _PAN = 1.6, 1.25, 0.2
_FIT_MARGIN = 0.35


class TimelineView(Widget, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("w,plus,equals_sign", "zoom(1)"),
        Binding("s,minus", "zoom(-1)"),
        Binding("a,left", "pan(-1)"),
        Binding("d,right", "pan(1)"),
        Binding("up", "lane(-1)"),
        Binding("down", "lane(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("comma", "along(-1)"),
        Binding("full_stop", "along(1)"),
        Binding("0,home", "whole_step"),
        Binding("f", "fit"),
        Binding("o", "overview"),
        Binding("c", "critical"),
        Binding("b", "blame"),
        Binding("backspace", "back"),
        Binding("enter", "select_middle"),
        Binding("escape", "deselect"),
    ]

    class Selected(Message):
        pass

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.lanes, self.palette = Lanes(step), DARK
        self.start_ns, self.span_ns = 0.0, float(step.length_ns)
        self.first_sm, self.overview, self.shows_critical = 0, True, False
        self.selected: int | None = None
        self._trail: list[int] = []  # the tasks that `b` has left
        self._strips: list[Strip] | None = None
        self._grabbed: tuple[Offset, float, int] | None = None
        self._dragged = False

    @property
    def step(self) -> Step:
        return self.lanes.step

    # ---- Drawing

    @property
    def _gutter(self) -> int:
        return gutter_width(self.step.timeline.manifest)

    @property
    def _columns(self) -> int:
        return max(1, self.size.width - self._gutter)

    @property
    def _rows(self) -> int:
        """Between the ruler and the map. When folded, each rank has an equal number."""
        timeline = self.step.timeline
        rows = min(max(1, self.size.height - 2), timeline.kind.sms)
        return (rows - rows % timeline.tasks.ranks or rows) if self.overview else rows

    @property
    def row_edges(self) -> Array:
        sms = self.step.timeline.kind.sms
        if self.overview:
            return np.arange(self._rows + 1) * sms // self._rows
        return np.arange(self._rows + 1) + min(self.first_sm, sms - self._rows)

    def paint(self) -> list[Strip]:
        edges_ns = np.linspace(self.start_ns, self.start_ns + self.span_ns, self._columns + 1)
        painter = Painter(
            self.lanes,
            self.palette,
            self.rich_style,
            edges_ns,
            self.row_edges,
            self.selected,
            self.shows_critical,
        )
        rows = [painter.ruler(), *painter.lanes_rows(), painter.minimap()]
        return list(map(Strip, rows))

    def render_line(self, y: int) -> Strip:
        self._strips = self._strips or self.paint()
        strip = self._strips[y] if y < len(self._strips) else Strip([])
        return strip.adjust_cell_length(self.size.width, self.rich_style)

    def redraw(self) -> None:
        length_ns, sms = self.step.length_ns, self.step.timeline.kind.sms
        self.span_ns = min(max(self.span_ns, _NARROWEST_NS), length_ns)
        self.start_ns = min(max(self.start_ns, 0), length_ns - self.span_ns)
        self.first_sm = min(max(self.first_sm, 0), sms - self._rows)
        self._strips = None
        self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def set_palette(self, palette: Palette) -> None:
        self.palette = palette
        self.redraw()

    # ---- Moving about

    def show_step(self, step: Step) -> None:
        """The window stays on the same part of the step."""
        stretch = step.length_ns / self.step.length_ns
        if step.timeline is not self.step.timeline:
            self.selected, self._trail = None, []
        self.lanes = Lanes(step)
        self.start_ns, self.span_ns = self.start_ns * stretch, self.span_ns * stretch
        self.select(self.selected)

    def frame(self, start_ns: float, end_ns: float, margin: float = _FIT_MARGIN) -> None:
        span_ns = end_ns - start_ns
        self.start_ns, self.span_ns = start_ns - margin * span_ns, (1 + 2 * margin) * span_ns
        self.redraw()

    def select(self, task: int | None) -> None:
        """Also brings the task into view."""
        self.selected = task
        if task is not None:
            sm, ready_ns, ended_ns = (
                self.step.timeline.tasks.sm[task],
                self.step.ready[task],
                self.step.ended[task],
            )
            if not self.first_sm <= sm < self.first_sm + self._rows:
                nearest = sm if sm < self.first_sm else sm - self._rows + 1
                self.first_sm = int(
                    nearest if abs(nearest - self.first_sm) == 1 else sm - self._rows // 2
                )
            if ended_ns < self.start_ns or self.step.free[task] > self.start_ns + self.span_ns:
                self.start_ns = float(ready_ns + ended_ns - self.span_ns) / 2
        self.redraw()
        self.post_message(self.Selected())

    def go_to(self, task: int) -> None:
        self.overview, self.selected = False, task
        self.action_fit()
        self.select(task)

    def zoom(self, factor: float, about_ns: float) -> None:
        share = (about_ns - self.start_ns) / self.span_ns
        self.span_ns = max(self.span_ns / factor, _NARROWEST_NS)
        self.start_ns = about_ns - share * self.span_ns
        self.redraw()

    def select_at(self, sm: int, at_ns: float) -> None:
        task = int(self.lanes.tasks_at(np.array([sm]), np.array([at_ns]))[0, 0])
        self.select(task if self.step.timeline.tasks.sm[task] == sm else None)

    @property
    def _focus_ns(self) -> float:
        """The selected task if it is in view, and else the middle."""
        if self.selected is not None:
            at_ns = float(self.step.ready[self.selected] + self.step.ended[self.selected]) / 2
            if 0 <= at_ns - self.start_ns <= self.span_ns:
                return at_ns
        return self.start_ns + self.span_ns / 2

    def action_zoom(self, direction: int) -> None:
        self.zoom(_ZOOM**direction, self._focus_ns)

    def action_pan(self, direction: int) -> None:
        self.start_ns += direction * _PAN * self.span_ns
        self.redraw()

    def action_lane(self, lanes: int) -> None:
        """Moves the selection if there is one, and else scrolls."""
        self.overview, tasks = False, self.step.timeline.tasks
        if self.selected is None:
            self.first_sm += lanes
            self.redraw()
        else:
            busy = np.unique(tasks.sm)
            at = np.searchsorted(busy, tasks.sm[self.selected]) + lanes
            self.select_at(int(busy[np.clip(at, 0, len(busy) - 1)]), self._focus_ns)

    def action_page(self, pages: int) -> None:
        self.action_lane(pages * self._rows)

    def action_along(self, direction: int) -> None:
        if self.selected is None:
            self.action_select_middle()
            return
        tasks = self.step.timeline.tasks
        sm, place = tasks.sm[self.selected], tasks.index_in_queue[self.selected] + direction
        if tasks.queue_start[sm] <= place < tasks.queue_start[sm + 1]:
            self.select(int(tasks.queue[place]))

    def action_select_middle(self) -> None:
        """Takes the critical path's task there, as the one most likely to matter."""
        path = self.step.critical_path
        at = int(np.searchsorted(self.step.ended[path], self.start_ns + self.span_ns / 2))
        self.select(int(path[min(at, len(path) - 1)]))

    def action_deselect(self) -> None:
        self.select(None)

    def action_whole_step(self) -> None:
        self.frame(0, self.step.length_ns)

    def action_fit(self) -> None:
        """From the start of the producer to blame, to the end of the selected task."""
        if (task := self.selected) is not None:
            step = self.step
            start_ns = step.free[task]
            if step.held_by_producer[task]:
                start_ns = min(start_ns, step.ready[step.blamed[task]])
            self.frame(float(start_ns), float(step.ended[task]))

    def action_overview(self) -> None:
        self.overview = not self.overview
        self.select(self.selected)

    def action_critical(self) -> None:
        self.shows_critical = not self.shows_critical
        self.select(self.selected)

    def action_blame(self) -> None:
        if self.selected is None:
            self.action_select_middle()
        elif self.step.has_producer[self.selected]:
            self._trail.append(self.selected)
            self.select(int(self.step.blamed[self.selected]))
        else:
            self.notify("This task needs only the step before.")

    def action_back(self) -> None:
        if self._trail:
            self.select(self._trail.pop())

    # ---- The mouse

    def _time_at(self, x: int) -> float:
        return self.start_ns + (max(0, x - self._gutter) + 0.5) * self.span_ns / self._columns

    def on_mouse_scroll_up(self, event: events.MouseEvent) -> None:
        self.zoom(_WHEEL_ZOOM, self._time_at(event.x))

    def on_mouse_scroll_down(self, event: events.MouseEvent) -> None:
        self.zoom(1 / _WHEEL_ZOOM, self._time_at(event.x))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._grabbed, self._dragged = (event.offset, self.start_ns, self.first_sm), False
        self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._grabbed and (moved := event.offset - self._grabbed[0]):
            self._dragged = True
            self.start_ns = self._grabbed[1] - moved.x * self.span_ns / self._columns
            self.first_sm = self._grabbed[2] - moved.y
            self.redraw()

    def on_mouse_up(self, event: events.MouseUp) -> None:
        self.release_mouse()
        clicked, self._grabbed = self._grabbed and not self._dragged, None
        if clicked and 1 <= event.y <= self._rows:
            self.select_at(int(self.row_edges[event.y - 1]), self._time_at(event.x))
        elif clicked and event.y == self._rows + 1:  # the map
            share = (event.x - self._gutter + 0.5) / self._columns
            self.start_ns = share * self.step.length_ns - self.span_ns / 2
            self.redraw()
