"""The one allocator of pages, for every sequence and every group of layers."""

import sys
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from mpkspec.ir.layout import PAGE_TOKENS, ceil_div


def _first_seen(position: int, window: int | None) -> int:
    """The first page that the token at `position` attends to."""
    return 0 if window is None else max(0, position + 1 - window) // PAGE_TOKENS


@dataclass
class _Table:
    window: int | None
    pages: list[int] = field(default_factory=list)
    first: int = 0  # those before it have been given back


class PagePool:
    """Pages are numbers from 0. Each owner has a table of them for each group of layers."""

    def __init__(self, windows: Sequence[int | None], step_rows: int) -> None:
        self._windows = windows
        self._tables: dict[Hashable, list[_Table]] = {}
        self._free: list[int] = []
        self.size, self.has_windows = 0, any(windows)
        self._most_pages = [  # that a table holds at once
            ceil_div(window + step_rows, PAGE_TOKENS) + 1 if window else sys.maxsize
            for window in windows
        ]

    @property
    def free(self) -> int:
        return len(self._free)

    def grow_to(self, size: int) -> None:
        """The last are taken first: in their own order, a kernel could ignore its page table."""
        self._free[:0] = range(self.size, size)
        self.size = max(self.size, size)

    def most_needed(self, tokens: int) -> int:
        """At any one time, by a sequence of so many."""
        pages = ceil_div(tokens, PAGE_TOKENS)
        return sum([min(pages, most) for most in self._most_pages])

    def held(self, owner: Hashable) -> int:
        return sum(len(table.pages) - table.first for table in self._tables.get(owner, ()))

    def lacking(self, owner: Hashable, tokens: int) -> int:
        """How many more it needs, to hold so many."""
        pages = ceil_div(tokens, PAGE_TOKENS)
        if not (tables := self._tables.get(owner)):
            return pages * len(self._windows)
        return max(0, pages - len(tables[0].pages)) * len(tables)

    def grant(self, owner: Hashable, tokens: int) -> Iterator[tuple[int, int, int]]:
        """Gives the group, the index and the page of each new entry."""
        if owner not in self._tables:
            self._tables[owner] = [_Table(window) for window in self._windows]
        for group, table in enumerate(self._tables[owner]):
            while len(table.pages) * PAGE_TOKENS < tokens:
                table.pages.append(self._free.pop())
                yield group, len(table.pages) - 1, table.pages[-1]

    def slide(self, owner: Hashable, position: int) -> None:
        """Takes back the pages that no window reaches from `position` on."""
        for table in self._tables.get(owner, ()):
            if table.window and (first := _first_seen(position, table.window)) > table.first:
                self._free += table.pages[table.first : first]
                table.first = first

    def can_resume_at(self, owner: Hashable, position: int) -> bool:
        """Whether it still has each page that the token at `position` attends to."""
        tables = self._tables.get(owner, ())
        return len(tables) == len(self._windows) and all(
            table.first <= _first_seen(position, table.window)
            and position <= len(table.pages) * PAGE_TOKENS
            for table in tables
        )

    def truncate(self, owner: Hashable, tokens: int) -> None:
        """Takes back the pages after so many tokens. It must be able to resume there."""
        for table in self._tables.get(owner, ()):
            self._free += table.pages[(pages := ceil_div(tokens, PAGE_TOKENS)) :]
            del table.pages[pages:]

    def hand_over(self, owner: Hashable, heir: Hashable) -> None:
        self._tables[heir] = self._tables.pop(owner, [])

    def release(self, owner: Hashable) -> None:
        for table in self._tables.pop(owner, ()):
            self._free += table.pages[table.first :]

    def keep_only(self, owners: Collection[Hashable]) -> None:
        """Every other page is then free, whatever an interruption has left undone."""
        self._tables = {owner: self._tables[owner] for owner in owners if owner in self._tables}
        tables = (table for own in self._tables.values() for table in own)
        held = {page for table in tables for page in table.pages[table.first :]}
        self._free = [page for page in range(self.size) if page not in held]
