"""Spec files and places in them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True, eq=False)
class Source:
    """One file of an `extends` chain, or the text of one override."""

    name: str
    text: str
    path: Path | None = None


@dataclass(frozen=True)
class Span:
    """The characters [start, end) of a source."""

    source: Source
    start: int
    end: int

    @cached_property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @cached_property
    def line_text(self) -> str:
        return self.source.text[self.start - self.column + 1 :].partition("\n")[0]

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"
