"""A table that sorts by any column, and leads from a row to a task."""

from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import DataTable

from mpkspec.trace.views.table import Table
from mpkspec.tui.look import plain

_EMPTY = Table("", (), [], [])


class GoTo(Message):
    """Asks for a task to be shown in the timeline."""

    def __init__(self, task: int) -> None:
        super().__init__()
        self.task = task


class TableView(DataTable[Text]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sort_by(1)"),
        Binding("S", "sort_by(-1)"),
        Binding("r", "reverse"),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id=id, cursor_type="row", fixed_columns=1, zebra_stripes=True)
        self.table = _EMPTY
        self._sorted_by: int | None = None
        self._descending = True

    def show(self, table: Table) -> None:
        """Leaves the cursor where it is if nothing has changed."""
        if table != self.table:
            self._sorted_by = self._sorted_by if table.columns == self.table.columns else None
            self.table = table
            self._fill()

    def show_nothing(self) -> None:
        self.show(_EMPTY)

    def _fill(self) -> None:
        table = self.table
        order = list(range(len(table.rows)))
        if (by := self._sorted_by) is not None:
            filled = [row for row in order if table.rows[row][by] is not None]
            filled.sort(key=lambda row: table.rows[row][by], reverse=self._descending)
            order = filled + sorted(set(order) - set(filled))
        self.clear(columns=True)
        for number, column in enumerate(table.columns):
            arrow = ("▼" if self._descending else "▲") * (number == self._sorted_by)
            title = plain(column.title + arrow)
            title.justify = "right" if column.format else "left"
            self.add_column(title)
        for row in order:
            cells = [
                plain(c.show(cell)) for c, cell in zip(table.columns, table.rows[row], strict=True)
            ]
            for cell, column in zip(cells, table.columns, strict=True):
                cell.justify = "right" if column.format else "left"
            self.add_row(*cells, key=str(row))

    def _sort(self, column: int) -> None:
        is_again = column == self._sorted_by
        self._descending = (
            not self._descending if is_again else bool(self.table.columns[column].format)
        )
        self._sorted_by = column
        self._fill()

    def action_sort_by(self, direction: int) -> None:
        if self.table.columns:
            self._sort(((self._sorted_by or 0) + direction) % len(self.table.columns))

    def action_reverse(self) -> None:
        if self.table.columns:
            self._sort(self._sorted_by or 0)

    def on_data_table_header_selected(self, event: DataTable.HeaderSelected) -> None:
        self._sort(event.column_index)

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        row = int(event.row_key.value or 0)
        if self.table.tasks and (task := self.table.tasks[row]) is not None:
            self.post_message(GoTo(task))
