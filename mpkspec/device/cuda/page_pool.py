"""The pages of each rank, and every sequence's page tables."""

from bisect import bisect_right

import numpy as np

from mpkspec.device.cuda.ranks import Ranks
from mpkspec.ir.layout import MAX_SEQUENCES, PAGE_TOKENS, ceil_div
from mpkspec.ir.records import EXTENT_SHIFT, EXTENTS
from mpkspec.ir.values import Array

_LEAST_EXTENT_BYTES = 64 << 20


class DevicePages:
    """Grows by extents as requests need it, so a large context limit costs nothing until used.

    No kernel may be running while it grows.
    """

    def __init__(self, cuda: Ranks, page_bytes: int, page_groups: int) -> None:
        self._cuda, self._page_bytes, self._tables = cuda, page_bytes, MAX_SEQUENCES * page_groups
        self.extents: list[int] = []  # their addresses
        self._starts = [0]  # the number of each one's first page, and then the count of all
        self.table_pages, self.tables_address = 0, 0

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def can_grow(self) -> bool:
        return len(self.extents) < EXTENTS

    def entries(self, pages: Array) -> Array:
        """What a page table holds for each."""
        starts = np.array(self._starts)
        extent = np.searchsorted(starts, pages, side="right") - 1
        return np.asarray(extent << EXTENT_SHIFT | pages - starts[extent])

    def _address(self, page: int) -> int:
        extent = bisect_right(self._starts, page) - 1
        return self.extents[extent] + (page - self._starts[extent]) * self._page_bytes

    def copy(self, targets: list[int], sources: list[int]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self._cuda.copy(self._address(target), self._address(source), self._page_bytes)

    def grow(self, pages: int, most_pages: int) -> None:
        """By at least half, where there is room, so that a few extents reach any size."""
        generous = max(len(self) * 3 // 2, _LEAST_EXTENT_BYTES // self._page_bytes)
        is_last = len(self.extents) == EXTENTS - 1
        pages = most_pages if is_last else max(pages, min(generous, most_pages))
        self.extents.append(self._cuda.allocate((pages - len(self)) * self._page_bytes))
        self._starts.append(pages)

    def holds(self, tokens: int) -> bool:
        return tokens <= self.table_pages * PAGE_TOKENS

    def widen_tables(self, tokens: int) -> None:
        cuda, pages = self._cuda, max(64, 2 * self.table_pages, ceil_div(tokens, PAGE_TOKENS))
        tables = np.zeros((self._tables, pages), np.uint32)
        if self._tables * self.table_pages:
            old = np.empty((self._tables, self.table_pages), np.uint32)
            tables[:, : self.table_pages] = cuda.read(self.tables_address, old)
        address = cuda.upload(tables)
        if self.tables_address:
            cuda.free(self.tables_address)
        self.table_pages, self.tables_address = pages, address
