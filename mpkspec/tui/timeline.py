"""The widget with a lane for each SM: its window, its selection, and how they are moved."""

from typing import ClassVar

import numpy as np
from textual.binding import Binding, BindingType
from textual.strip import Strip

from mpkspec.ir.values import Array
from mpkspec.trace.analysis.lanes import Lanes
from mpkspec.trace.analysis.layers import same_moments
from mpkspec.trace.ledger.memory import bandwidth_of
from mpkspec.trace.step import Step
from mpkspec.tui.painter import Painter, gutter_width
from mpkspec.tui.zoomable import Zoomable

_ROWS_ABOVE, _ROWS_BELOW = 2, 2  # the rulers of time and of layers; the bandwidth and the map


class TimelineView(Zoomable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "lane(-1)"),
        Binding("down", "lane(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("comma", "along(-1)"),
        Binding("full_stop", "along(1)"),
        Binding("f", "fit"),
        Binding("o", "overview"),
        Binding("c", "critical"),
        Binding("b", "blame"),
        Binding("backspace", "back"),
        Binding("enter", "select_middle"),
        Binding("escape", "deselect"),
    ]

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.lanes, self.overview, self.shows_critical = Lanes(step), True, False
        self._memory = bandwidth_of(step)
        self.selected: int | None = None
        self._trail: list[int] = []  # the tasks that `b` has left

    @property
    def step(self) -> Step:
        return self.lanes.step

    # ---- Drawing

    @property
    def _gutter(self) -> int:
        return gutter_width(self.step.timeline.manifest)

    @property
    def length_ns(self) -> int:
        return self.step.length_ns

    @property
    def _hidden_rows(self) -> int:
        return self.step.timeline.kind.sms - self._rows

    @property
    def _rows(self) -> int:
        """When folded, each rank has an equal number."""
        timeline = self.step.timeline
        rows = min(max(1, self.size.height - _ROWS_ABOVE - _ROWS_BELOW), timeline.kind.sms)
        return (rows - rows % timeline.tasks.ranks or rows) if self.overview else rows

    @property
    def row_edges(self) -> Array:
        sms = self.step.timeline.kind.sms
        if self.overview:
            return np.arange(self._rows + 1) * sms // self._rows
        return np.arange(self._rows + 1) + min(self.first_row, sms - self._rows)

    def paint(self) -> list[Strip]:
        painter = Painter(
            self.lanes,
            self._memory,
            self.palette,
            self.rich_style,
            self.edges_ns,
            self.row_edges,
            self.selected,
            self.shows_critical,
        )
        rows = [painter.ruler(), painter.layers(), *painter.lanes_rows()]
        return list(map(Strip, [*rows, painter.bandwidth(), painter.minimap()]))

    # ---- Moving about

    def show_step(self, step: Step) -> None:
        """The window stays on the same part of the same layers."""
        window_ns = self.start_ns, self.start_ns + min(self.span_ns, self.length_ns)
        start_ns, end_ns = same_moments(self.step, step, window_ns)
        if step.timeline is not self.step.timeline:
            self.selected, self._trail = None, []
        self.lanes, self._memory = Lanes(step), bandwidth_of(step)
        self.start_ns, self.span_ns = start_ns, end_ns - start_ns
        self.select(self.selected)

    def select(self, task: int | None) -> None:
        """Also brings the task into view."""
        self.selected = task
        if task is not None:
            sm, ready_ns, ended_ns = (
                self.step.timeline.tasks.sm[task],
                self.step.ready[task],
                self.step.ended[task],
            )
            self._reveal_row(int(sm), self._rows)
            if ended_ns < self.start_ns or self.step.free[task] > self.start_ns + self.span_ns:
                self.start_ns = float(ready_ns + ended_ns - self.span_ns) / 2
        self.redraw()
        self.post_message(self.Selected())

    def go_to(self, task: int) -> None:
        self.overview, self.selected = False, task
        self.action_fit()
        self.select(task)

    def select_at(self, sm: int, at_ns: float) -> None:
        task = int(self.lanes.tasks_at(np.array([sm]), np.array([at_ns]))[0, 0])
        self.select(task if self.step.timeline.tasks.sm[task] == sm else None)

    def _click(self, y: int, at_ns: float) -> None:
        if 0 <= (row := y - _ROWS_ABOVE) < self._rows:
            self.select_at(int(self.row_edges[row]), at_ns)

    @property
    def _selected_ns(self) -> float | None:
        task = self.selected
        return None if task is None else float(self.step.ready[task] + self.step.ended[task]) / 2

    def action_lane(self, lanes: int) -> None:
        """Moves the selection if there is one, and else scrolls."""
        self.overview, tasks = False, self.step.timeline.tasks
        if self.selected is None:
            self.first_row += lanes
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
