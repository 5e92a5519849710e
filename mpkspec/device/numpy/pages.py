"""The NumPy backend's pool of pages, with the groups and offsets that a GPU's has."""

import numpy as np

from mpkspec.ir.layout import BF16_BYTES, PAGE_TOKENS, ceil_div
from mpkspec.ir.program import Plan
from mpkspec.ir.state import FixedState, KvCache
from mpkspec.ir.values import Array


class Pages:
    """In float32. A new page is all NaN, so that reading what nobody wrote shows in the logits."""

    def __init__(self, plan: Plan) -> None:
        self._places, self._groups = plan.state_places, plan.page_groups
        self._first_blocks, self._page_bytes = plan.first_blocks, plan.page_bytes
        self.data = np.empty((plan.ranks, 0, plan.page_bytes // BF16_BYTES), np.float32)

    def __len__(self) -> int:
        return self.data.shape[1]

    def grow_to(self, pages: int) -> None:
        grown = np.full((len(self.data), pages, self.data.shape[2]), np.nan, np.float32)
        grown[:, : len(self)] = self.data
        self.data = grown

    def _of(self, cache: KvCache, rank: int) -> Array:
        """A view of [pages, heads, PAGE_TOKENS, words]."""
        start, size = self._places[cache].offset_bytes // BF16_BYTES, cache.page_bytes // BF16_BYTES
        own = self.data[rank, :, start : start + size]
        return own.reshape(len(own), cache.heads, PAGE_TOKENS, cache.token_words)

    def _table(self, cache: KvCache, slot: Array | int) -> Array | int:
        return slot * self._groups + self._places[cache].page_group

    def read(
        self, cache: KvCache, rank: int, heads: slice, tables: Array, slot: int, tokens: range
    ) -> Array:
        """[heads, tokens, words]"""
        first, skipped = divmod(tokens.start, PAGE_TOKENS)
        last = ceil_div(tokens.stop, PAGE_TOKENS) if tokens else first
        found = self._of(cache, rank)[tables[self._table(cache, slot), first:last], heads]
        shape = found.shape[1], len(found) * PAGE_TOKENS, cache.token_words
        return found.swapaxes(0, 1).reshape(shape)[:, skipped : skipped + len(tokens)]

    def write(
        self,
        cache: KvCache,
        rank: int,
        place: tuple[slice, slice],
        tables: Array,
        rows: Array,
        data: Array,
    ) -> None:
        """Takes Row records, and [rows, heads, words] for the heads and the words of `place`."""
        index, token = np.divmod(rows["position"], PAGE_TOKENS)
        pages, (heads, words) = tables[self._table(cache, rows["slot"]), index], place
        self._of(cache, rank)[pages, heads, token, words] = data

    def columns_of(
        self, state: FixedState, rank: int, tables: Array, slot: int, columns: range
    ) -> tuple[Array, tuple[Array, ...]]:
        """A view of the pool, and the index that gives [columns, depth] of one sequence in it."""
        in_a_page = self._page_bytes // state.block_bytes
        block_size = state.block_bytes // BF16_BYTES
        blocks = self.data[rank, :, : in_a_page * block_size].reshape(len(self), in_a_page, -1)
        used = blocks[:, :, : state.block_columns * state.depth]
        block, column = np.divmod(np.array(columns), state.block_columns)
        index, block = np.divmod(self._first_blocks[state] + block, in_a_page)
        pages = tables[(slot + 1) * self._groups - 1, index]
        return used.reshape(len(self), in_a_page, -1, state.depth), (pages, block, column)
