"""The NumPy backend's pool of pages, with the groups and offsets that a GPU's has."""

import numpy as np

from mpkspec.ir.layout import BF16_BYTES, PAGE_TOKENS, ceil_div
from mpkspec.ir.program import Plan
from mpkspec.ir.state import KvCache
from mpkspec.ir.values import Array


class Pages:
    """In float32. A new page is all NaN, so that reading what nobody wrote shows in the logits."""

    def __init__(self, plan: Plan) -> None:
        self._places, self._groups = plan.state_places, len(plan.page_windows)
        self.data = np.empty((plan.ranks, 0, plan.page_bytes // BF16_BYTES), np.float32)

    def __len__(self) -> int:
        return self.data.shape[1]

    def grow_to(self, pages: int) -> None:
        grown = np.full((len(self.data), pages, self.data.shape[2]), np.nan, np.float32)
        grown[:, : len(self)] = self.data
        self.data = grown

    def _of(self, cache: KvCache, rank: int) -> Array:
        """A view of [pages, 2, heads, PAGE_TOKENS, head_dim]."""
        start, size = (
            n // BF16_BYTES for n in (self._places[cache].offset_bytes, cache.page_bytes)
        )
        own = self.data[rank, :, start : start + size]
        return own.reshape(len(own), 2, cache.heads, PAGE_TOKENS, -1)[..., : cache.head_dim]

    def _table(self, cache: KvCache, slot: Array | int) -> Array | int:
        return slot * self._groups + self._places[cache].page_group

    def read(
        self, cache: KvCache, rank: int, heads: slice, tables: Array, slot: int, tokens: range
    ) -> Array:
        """[2, heads, tokens, head_dim]"""
        first, skipped = divmod(tokens.start, PAGE_TOKENS)
        last = ceil_div(tokens.stop, PAGE_TOKENS) if tokens else first
        found = self._of(cache, rank)[tables[self._table(cache, slot), first:last], :, heads]
        shape = 2, found.shape[2], len(found) * PAGE_TOKENS, cache.head_dim
        return found.transpose(1, 2, 0, 3, 4).reshape(shape)[:, :, skipped : skipped + len(tokens)]

    def write(
        self, cache: KvCache, rank: int, heads: slice, tables: Array, rows: Array, data: Array
    ) -> None:
        """Takes Row records, and [rows, 2, heads, head_dim]."""
        index, token = np.divmod(rows["position"], PAGE_TOKENS)
        self._of(cache, rank)[tables[self._table(cache, rows["slot"]), index], :, heads, token] = (
            data
        )
