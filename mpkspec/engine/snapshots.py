"""Copies of a fixed-size state, from which a prompt with a known beginning can go on.

Such a state cannot be cut back as a KV cache can, so a beginning is reused only up to a snapshot.
A snapshot is taken at the end of a page, and its pages idle in the prefix cache under that page's
key. Taking one and restoring one both copy pages, which needs a device with no unfinished command.
"""

from bisect import insort
from collections.abc import Callable

from mpkspec.engine.cached_pages import Name
from mpkspec.engine.pages import PagePool
from mpkspec.engine.request import Sequence
from mpkspec.ir.layout import PAGE_TOKENS

Copy = Callable[[list[int], list[int]], None]  # to these pages, from those

# At the end of a prompt. The next turn may not have them, as templates rewrite a reply's opening.
_UNSETTLED_TOKENS = 16


class Snapshots:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._wanted: dict[Sequence, list[int]] = {}  # positions, in rising order
        self._restoring: dict[Sequence, list[int]] = {}  # the pages that each holds meanwhile

    def _name(self, key: bytes, index: int) -> Name:
        return self._pool.fixed_group, (key, index)

    def _pages(self, key: bytes) -> list[int]:
        """None, unless all are still there."""
        cached, pages = self._pool.cache.pages, []
        for index in range(self._pool.fixed_pages):
            if (page := cached.get(self._name(key, index))) is None:
                return []
            pages.append(page)
        return pages

    def longest(self, keys: list[bytes]) -> int:
        """The most pages that end at a snapshot, and whose keys and values are cached too."""
        pool = self._pool
        counts = (count for count in range(len(keys), 0, -1) if self._pages(keys[count - 1]))
        return next((n for n in counts if not pool.fixed_group or pool.cached_pages(keys, n)), 0)

    def want(self, sequence: Sequence, pages: int) -> bool:
        """Asks for one after so many of its pages. Gives whether that is still to come."""
        position, wanted = pages * PAGE_TOKENS, self._wanted.setdefault(sequence, [])
        if sequence.planned < position <= sequence.most_reused and position not in wanted:
            insort(wanted, position)
        return position in wanted

    def admit(self, sequence: Sequence, keys: list[bytes]) -> None:
        """It goes on from a snapshot, if it has tokens cached.

        It leaves one where it parts from earlier prompts, as others may too, and one near its end.
        """
        if sequence.cached:
            self._restoring[sequence] = self._pages(keys[sequence.cached // PAGE_TOKENS - 1])
            self._pool.cache.hold(self._restoring[sequence])
        settled = (len(sequence.request.prompt) - _UNSETTLED_TOKENS) // PAGE_TOKENS
        if (common := self._pool.longest_cached(keys)) < settled:
            self.want(sequence, common)
        self.want(sequence, min(settled, len(keys)))

    def leave(self, sequence: Sequence) -> None:
        self._wanted.pop(sequence, None)
        self._pool.let_go(self._restoring.pop(sequence, []))

    def forget(self, keys: list[bytes]) -> None:
        for key in keys:
            self._pool.forget_name(
                self._name(key, 0)
            )  # the rest are then of no use, and go in time

    def most_rows(self, sequence: Sequence) -> int:
        """That its next chunk may have."""
        wanted = self._wanted.get(sequence)
        return wanted[0] - sequence.planned if wanted else sequence.rows_left

    def _reached(self) -> list[Sequence]:
        return [s for s, wanted in self._wanted.items() if wanted and wanted[0] == s.planned]

    @property
    def are_due(self) -> bool:
        """If so, no command may be sent before `copy` has been called."""
        return bool(self._restoring or self._reached())

    def _take(self, sequence: Sequence, copy: Copy) -> None:
        pool, key = self._pool, sequence.page_keys[sequence.planned // PAGE_TOKENS - 1]
        if sequence.has_ended or pool.free < pool.fixed_pages or self._pages(key):
            return
        copy(pages := pool.take(pool.fixed_pages), pool.fixed[sequence])
        pool.add_idle({self._name(key, index): page for index, page in enumerate(pages)})

    def _restore(self, sequence: Sequence, copy: Copy) -> None:
        pool, pages = self._pool, self._restoring.pop(sequence)
        if pool.free >= pool.fixed_pages:
            pool.fixed[sequence] = pool.take(pool.fixed_pages)
            copy(pool.fixed[sequence], pages)
        else:  # there is no room for both
            pool.release(sequence)
            sequence.planned = sequence.cached = 0
            sequence.reused_tokens *= sequence.was_preempted
        pool.let_go(pages)

    def copy(self, copy: Copy) -> None:
        """No command may be unfinished."""
        for sequence in self._reached():
            self._take(sequence, copy)
            del self._wanted[sequence][0]
        for sequence in list(self._restoring):
            self._restore(sequence, copy)
