"""A table that the report, the viewer and the page can all show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    format: str | None = ",.1f"  # None for text
    blank: str = ""

    def show(self, cell: Any) -> str:
        return self.blank if cell is None else format(cell, self.format or "")


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[Column, ...]
    rows: list[tuple[Any, ...]]
    tasks: Sequence[int | None]  # for each row, one to look at

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {c.key: cell for c, cell in zip(self.columns, row, strict=True)} for row in self.rows
        ]
