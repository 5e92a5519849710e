"""The tab of the whole run: its picture, and the words around it."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Static

from mpkspec.trace.format import Trace
from mpkspec.trace.run.requests import Histories
from mpkspec.trace.run.steps import RunSteps
from mpkspec.trace.step import Step
from mpkspec.trace.views.first_token import (
    delay_parts,
    milliseconds,
    request_text,
    run_text,
    step_text,
)
from mpkspec.tui import captions
from mpkspec.tui.legend import Legend
from mpkspec.tui.look import Palette, plain
from mpkspec.tui.run_view import CURSOR, RunView, phase_entries
from mpkspec.tui.zoomable import Zoomable

_PARTS_LISTED, _MORE_PARTS, _TALL_ROWS = 4, 2, 27  # a tall tab lists more


class RunTab(Vertical):
    DEFAULT_CSS = """
    RunTab > Static { background: $surface; text-wrap: nowrap; text-overflow: ellipsis; }
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.view = RunView(Histories(RunSteps(trace)))
        self._legend, self._details = Legend(gap="  "), Static()

    def compose(self) -> ComposeResult:
        yield from (self.view, self._legend, self._details)

    @property
    def title(self) -> Text:
        return captions.title_line(
            self.view.run.trace.manifest, plain(run_text(self.view.histories))
        )

    def set_palette(self, palette: Palette) -> None:
        self.view.set_palette(palette)
        self._legend.show(phase_entries(palette))
        self._describe()

    def follow(self, step: Step) -> None:
        """Selects the step that the timeline has moved to."""
        if (found := self.view.run.step_of(step.timeline, step.index)) is not None:
            self.view.select(self.view.row, found)

    def on_zoomable_selected(self, message: Zoomable.Selected) -> None:
        message.stop()
        self._describe()

    def on_resize(self) -> None:
        self._describe()

    def _describe(self) -> None:
        view, listed = self.view, _PARTS_LISTED + _MORE_PARTS * (self.size.height >= _TALL_ROWS)
        parts = delay_parts(view.histories, view.history)
        total_ns = sum(ns for ns, _ in parts)
        if len(parts) > listed:
            rest_ns = sum(ns for ns, _ in parts[listed - 1 :])
            parts[listed - 1 :] = [(rest_ns, "the rest")]
        lines = [f"{milliseconds(ns):>11} {ns / total_ns:>4.0%}  {cause}" for ns, cause in parts]
        lines += [""] * (listed - len(parts))
        lines.append(f"{CURSOR} {step_text(view.run, view.step)}")
        heading = plain(request_text(view.history), "bold")
        self._details.update(Text("\n").join([heading, *map(plain, lines)]))
