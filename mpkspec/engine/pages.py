"""The one allocator of pages, for every sequence and every group of layers."""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mpkspec.engine.cached_pages import CachedPages, Name
from mpkspec.ir.layout import PAGE_TOKENS, ceil_div

_ABSENT = -1  # in place of a page


def _first_seen(position: int, window: int | None) -> int:
    """The first page that the token at `position` attends to."""
    return 0 if window is None else max(0, position + 1 - window) // PAGE_TOKENS


@dataclass
class _Table:
    window: int | None
    pages: list[int] = field(default_factory=list)
    first: int = 0  # those before it have been given back
    shared: int = 0  # those before it are in the prefix cache, where other tables may have them


class PagePool:
    """Pages are numbers from 0. Each owner has a table of them for each group of layers.

    After those comes a table of `fixed_pages`, for any state that does not grow.
    """

    def __init__(self, windows: Sequence[int | None], step_rows: int, fixed_pages: int = 0) -> None:
        self._windows, self.fixed_pages, self.fixed_group = windows, fixed_pages, len(windows)
        self.fixed: dict[Hashable, list[int]] = {}
        self._tables: dict[Hashable, list[_Table]] = {}
        self._free: list[int] = []
        self.cache = CachedPages()
        self.size, self.has_windows = 0, any(windows)
        self._most_pages = [  # that a table holds at once
            ceil_div(window + step_rows, PAGE_TOKENS) + 1 if window else sys.maxsize
            for window in windows
        ]

    @property
    def free(self) -> int:
        """With those that would have to be evicted."""
        return len(self._free) + len(self.cache.idle)

    def grow_to(self, size: int) -> None:
        """The last are taken first: in their own order, a kernel could ignore its page table."""
        self._free[:0] = range(self.size, size)
        self.size = max(self.size, size)

    def most_needed(self, tokens: int) -> int:
        """At any one time, by a sequence of so many."""
        pages = ceil_div(tokens, PAGE_TOKENS)
        return self.fixed_pages + sum([min(pages, most) for most in self._most_pages])

    def held(self, owner: Hashable) -> int:
        growing = sum(len(table.pages) - table.first for table in self._tables.get(owner, ()))
        return growing + len(self.fixed.get(owner, ()))

    def lacking(self, owner: Hashable, tokens: int) -> int:
        """How many more it needs, to hold so many."""
        pages = ceil_div(tokens, PAGE_TOKENS)
        fixed = self.fixed_pages * (owner not in self.fixed)
        if not (tables := self._tables.get(owner)):
            return fixed + pages * len(self._windows)
        return fixed + max(0, pages - len(tables[0].pages)) * len(tables)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() if self._free else self.cache.evict() for _ in range(count)]

    def _fixed_entries(self, owner: Hashable) -> Iterator[tuple[int, int, int]]:
        return ((self.fixed_group, *entry) for entry in enumerate(self.fixed.get(owner, ())))

    def grant(self, owner: Hashable, tokens: int) -> Iterator[tuple[int, int, int]]:
        """Gives the group, the index and the page of each new entry."""
        if owner not in self._tables:
            self._tables[owner] = [_Table(window) for window in self._windows]
        for group, table in enumerate(self._tables[owner]):
            while len(table.pages) * PAGE_TOKENS < tokens:
                table.pages += self.take(1)
                yield group, len(table.pages) - 1, table.pages[-1]
        if self.fixed_pages and owner not in self.fixed:
            self.fixed[owner] = self.take(self.fixed_pages)
            yield from self._fixed_entries(owner)

    def entries(self, owner: Hashable) -> Iterator[tuple[int, int, int]]:
        """As `grant` gives them, for all that it holds."""
        for group, table in enumerate(self._tables.get(owner, ())):
            for index in range(table.first, len(table.pages)):
                yield group, index, table.pages[index]
        yield from self._fixed_entries(owner)

    def slide(self, owner: Hashable, position: int) -> None:
        """Takes back the pages that no window reaches from `position` on."""
        for table in self._tables.get(owner, ()):
            if table.window and (first := _first_seen(position, table.window)) > table.first:
                shared = max(table.first, min(table.shared, first))
                self._free += self.cache.release(table.pages[table.first : shared])
                self._free += table.pages[shared:first]
                table.first = first

    def can_resume_at(self, owner: Hashable, position: int) -> bool:
        """Whether it still has each page that the token at `position` attends to.

        A fixed state cannot be taken back, and a step that was abandoned may have changed it.
        """
        if self.fixed_pages:
            return False
        tables = self._tables.get(owner, ())
        return len(tables) == len(self._windows) and all(
            table.first <= _first_seen(position, table.window)
            and position <= len(table.pages) * PAGE_TOKENS
            for table in tables
        )

    def release(self, owner: Hashable) -> None:
        shared: list[tuple[int, int]] = []  # each with its index
        for table in self._tables.pop(owner, ()):
            shared += enumerate(table.pages[table.first : table.shared], table.first)
            self._free += table.pages[max(table.first, table.shared) :]
        self._free += self.fixed.pop(owner, ())
        # A page is of no use without those before it, so the last are the first to be evicted.
        self._free += self.cache.release(page for _, page in sorted(shared, reverse=True))

    def keep_only(self, tokens: Mapping[Hashable, int]) -> None:
        """Each of these owners keeps the pages for so many tokens, and the others keep none.

        The rest are then free or idle, whatever an interruption has left undone.
        """
        self._tables = {owner: self._tables[owner] for owner in tokens if owner in self._tables}
        self.fixed = {}  # see `can_resume_at`
        shared, private = list[int](), set[int]()
        for owner, tables in self._tables.items():
            for table in tables:
                del table.pages[ceil_div(tokens[owner], PAGE_TOKENS) :]
                shared += table.pages[table.first : table.shared]
                private.update(table.pages[max(table.first, table.shared) :])
        self.cache.mend(shared, private)
        taken = {*private, *shared, *self.cache.idle}
        self._free = [page for page in range(self.size) if page not in taken]

    # ---- The prefix cache. `keys` are those of a sequence's pages, from its first.

    def longest_cached(self, keys: Sequence[Hashable]) -> int:
        """The most pages after which a sequence could resume: a window needs only the last few."""
        cached, count = self.cache.pages, len(keys) if self._windows else 0
        for group in (group for group, window in enumerate(self._windows) if window is None):
            count = next((at for at in range(count) if (group, keys[at]) not in cached), count)
        while self.has_windows:
            missing = (
                index
                for group, window in enumerate(self._windows)
                if window
                for index in range(_first_seen(count * PAGE_TOKENS, window), count)
                if (group, keys[index]) not in cached
            )
            if (gap := next(missing, None)) is None:
                break
            count = gap  # any that ends between the two would need that page as well
        return count

    def _look_up(self, keys: Sequence[Hashable], position: int) -> list[_Table] | None:
        """The tables with which to resume there, if all their pages are cached."""
        cached, tables, end = self.cache.pages, [], ceil_div(position, PAGE_TOKENS)
        for group, window in enumerate(self._windows):
            first = _first_seen(position, window)
            pages = [cached.get((group, key), _ABSENT) for key in keys[first:end]]
            if _ABSENT in pages:
                return None
            tables.append(_Table(window, [_ABSENT] * first + pages, first, position // PAGE_TOKENS))
        return tables

    def cached_pages(self, keys: Sequence[Hashable], count: int) -> list[int]:
        """Those that `attach` would give, to resume after `count` whole pages."""
        tables = self._look_up(keys, count * PAGE_TOKENS) or ()
        return [page for table in tables for page in table.pages[table.first :]]

    def attach(self, owner: Hashable, keys: Sequence[Hashable], position: int) -> bool:
        """Gives an owner that has no pages those to resume there, if they are all cached.

        A last one that is not whole leaves the cache, since the owner will write to it.
        """
        if not (tables := self._look_up(keys, position)):
            return False
        for group, table in enumerate(tables):
            self.cache.hold(table.pages[table.first : table.shared])
            if position % PAGE_TOKENS:
                self.cache.forget((group, keys[table.shared]))
        self._tables[owner] = tables
        return True

    def publish(self, owner: Hashable, keys: Sequence[Hashable]) -> None:
        """Puts the owner's first pages in the cache. It must not write to them again."""
        for group, table in enumerate(self._tables.get(owner, ())):
            for index in range(max(table.first, table.shared), len(keys)):
                table.shared = index + 1
                self._free += self.cache.add((group, keys[index]), table.pages[index])

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            for group in range(len(self._windows)):
                self.forget_name((group, key))

    def forget_name(self, name: Name) -> None:
        self._free += self.cache.forget(name)

    def add_idle(self, pages: Mapping[Name, int]) -> None:
        """Puts pages that no table has in the cache."""
        for name, page in pages.items():
            self._free += self.cache.add(name, page)
        self.let_go(pages.values())

    def let_go(self, pages: Iterable[int]) -> None:
        """Of cached pages that were held outside any table."""
        self._free += self.cache.release(pages)
