"""Spec files and places in them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class Citation:
    """Says where the characters [start, end) of a generated source came from."""

    start: int
    end: int
    note: str


@dataclass(frozen=True, eq=False)
class Source:
    """One file of an `extends` chain, or the text of one override."""

    name: str
    text: str
    path: Path | None = None
    citations: tuple[Citation, ...] = ()  # each before those that lie within it
    imported_from: Path | None = None  # the config that the text was made from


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

    @property
    def citation(self) -> str | None:
        """The note of the innermost citation that this span starts in."""
        around = (c for c in reversed(self.source.citations) if c.start <= self.start < c.end)
        return next((citation.note for citation in around), None)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"
