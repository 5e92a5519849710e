"""The tab that divides the time above the floor among its causes."""

from typing import Any

from mpkspec.trace.ledger.causes import Ledger
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.sentences import NO_TOTALS, headline, microseconds
from mpkspec.trace.views.table import Column, Table
from mpkspec.tui.table_view import TableView

_BAR_COLUMNS = 10
_COLUMNS = (
    Column("cause", "cause, and its ops", None),
    Column("us", "µs", "z,.1f"),
    Column("share", "share", "z.0%"),
    Column("bar", "", None),
    Column("what", "what it is, and where", None),
)


def _table(totals: Totals, ledger: Ledger) -> Table:
    manifest = totals.timeline.manifest
    rows: list[tuple[Any, ...]] = []
    tasks: list[int | None] = []
    for account in ledger.shown:
        share, entries = ledger.share(account.ns), account.largest
        bar = "▇" * round(min(share, 1) * _BAR_COLUMNS)
        rows.append((account.cause.label, account.ns / 1e3, share, bar, account.cause.meaning))
        tasks += [entries[0].task if entries else None, *(entry.task for entry in entries)]
        for entry in entries:
            line = f"{manifest.cite(entry.op.place)}  {manifest.line_text(entry.op.place)}"
            rows.append((f"  {entry.op.name}", entry.ns / 1e3, None, "", line))
    return Table("Ledger", _COLUMNS, rows, tasks)


class LedgerView(TableView):
    def show_ledger(self, totals: Totals, ledger: Ledger | None) -> str:
        """Returns the caption."""
        if ledger is None:
            self.show_nothing()
            return NO_TOTALS if totals.hung else "These steps have no floor, and so no ledger."
        self.show(_table(totals, ledger))
        return f"The causes add up to {microseconds(ledger.lost_ns)}. {headline(totals)}"

    def _sort(self, column: int) -> None:
        """Does nothing: sorting would separate the ops from their causes."""
