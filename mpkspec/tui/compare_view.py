"""The tab that compares two traces: op by op, and then their specs and settings."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Static

from mpkspec.trace.totals import Totals
from mpkspec.trace.views.edits import changed_lines
from mpkspec.trace.views.sentences import NO_TOTALS, break_even_text, headline
from mpkspec.trace.views.tables import compare
from mpkspec.tui.look import plain
from mpkspec.tui.table_view import TableView

_CHANGES_LISTED = 6


def _changes_text(totals: Totals, other: Totals) -> str:
    lines = changed_lines(other, totals, _CHANGES_LISTED)
    heading = "From the other's spec to this one" + ("" if lines else ": no change")
    return "\n".join(filter(None, [break_even_text(totals, other), heading, *lines]))


class CompareView(Vertical):
    DEFAULT_CSS = """
    CompareView > Static { background: $surface; text-wrap: nowrap; text-overflow: ellipsis; }
    """

    def __init__(self) -> None:
        super().__init__()
        self._table, self._changes = TableView("compare"), Static()

    def compose(self) -> ComposeResult:
        yield from (self._table, self._changes)

    def show(self, totals: Totals, other: Totals | None) -> str:
        """Returns the caption."""
        self._changes.update("")
        if totals.hung or (other and other.hung):
            self._table.show_nothing()
            return NO_TOTALS
        if other is None:
            self._table.show_nothing()
            return f"To compare, give --against a trace with {totals.timeline.kind.name} steps."
        self._table.show(compare(totals, other))
        self._changes.update(plain(_changes_text(totals, other)))
        return f"In µs. The other is {other.timeline.manifest.title}: {headline(other)}"
