"""What a layer keeps between steps. Allocation, the floor and sharding all follow from it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from mpkspec.ir.layout import (
    ALIGN_BYTES,
    BF16_BYTES,
    MOST_SLAB_BYTES,
    PAGE_TOKENS,
    PREFILL_DIMS,
    PREFILL_QUERIES,
    SLAB_TOKENS,
    TILE_BYTES,
    WIDE_QUERIES,
    ceil_div,
    round_up,
)
from mpkspec.ir.values import Array, Tensor, visible

FLOAT_BYTES = 4
_TAIL_BLOCK_COLUMNS = 128
_MOST_WARP_DIMS = 256  # of a head that one warp holds in registers


@dataclass(frozen=True, eq=False)
class State(ABC):
    """It lies in pages of one pool, and either grows with a sequence or has a fixed size."""

    name: str

    @property
    @abstractmethod
    def size(self) -> int:
        """The columns by which tasks divide it."""

    @abstractmethod
    def shard(self, size: int) -> "State":
        """What a rank keeps that has `size` of the columns."""


@dataclass(frozen=True, eq=False)
class KvCache(State):
    """The keys and values that attention reads. cuda/attention/cache.cuh says where each lies.

    A page holds PAGE_TOKENS tokens. Caches with one window share their page tables.
    """

    window: int | None  # the tokens that one sees, itself among them; None for all
    heads: int
    head_dim: int  # of a key, or of its first part
    value_dim: int
    second_dim: int = 0  # of a key's second part
    has_own_values: bool = True  # or else a value is the first part of its key
    is_chunked: bool = False  # the window starts anew at each of its multiples
    scales: Tensor | None = None  # of the keys and of the values, where they are kept in FP8
    skips_first: bool = False  # no row sees position 0, which a multi-token head has no input for

    @property
    def size(self) -> int:
        return self.heads * self.head_dim

    @property
    def is_wide(self) -> bool:
        """Whether it needs the general kernels, in which the warps share out a head's dims."""
        is_plain = self.has_own_values and not self.second_dim and self.value_dim == self.head_dim
        return not is_plain or self.head_dim > _MOST_WARP_DIMS

    @property
    def padded_dims(self) -> int:
        """Of a key's first part, in whole Ks of one mma."""
        return round_up(self.head_dim, 16)

    @property
    def key_words(self) -> int:
        return self.padded_dims + round_up(self.second_dim, 16)

    @property
    def first_value(self) -> int:
        """Among a token's words. In FP8 each word holds a dim of both the key and the value."""
        return self.key_words if self.has_own_values and not self.scales else 0

    @property
    def token_words(self) -> int:
        """The 16-bit words that one head keeps for a token."""
        return max(self.key_words, self.first_value + round_up(self.value_dim, 16))

    @property
    def slab_bytes(self) -> int:
        """The keys and values of one head for SLAB_TOKENS tokens."""
        return SLAB_TOKENS * self.token_words * BF16_BYTES

    @property
    def head_page_bytes(self) -> int:
        return PAGE_TOKENS // SLAB_TOKENS * self.slab_bytes

    @property
    def page_bytes(self) -> int:
        """Its share of a page, with any padding."""
        return self.heads * self.head_page_bytes

    @property
    def token_bytes(self) -> int:
        """What a step must read for each token that a row sees, without padding."""
        numbers = self.head_dim + self.second_dim + self.value_dim * self.has_own_values
        return self.heads * numbers * (1 if self.scales else BF16_BYTES)

    def visible(self, context: float) -> float:
        """The earlier tokens that are loaded for a row. A chunk loads as many as a window does."""
        return visible(context, self.window)

    def reach(self, positions: Array) -> Array:
        """How many tokens a row at each position sees, itself among them."""
        if self.window is None:
            return positions + (not self.skips_first)
        earlier = positions % self.window if self.is_chunked else positions.clip(0, self.window - 1)
        return np.asarray(earlier + 1)

    def shard(self, size: int) -> "KvCache":
        return replace(self, heads=size // self.head_dim)

    def tile_slabs(self, tile_bytes: int) -> int:
        """As many as fit a tile, and divide a page. Wide heads go slab by slab."""
        fit, page = 1 if self.is_wide else tile_bytes // self.slab_bytes, PAGE_TOKENS // SLAB_TOKENS
        return max(count for count in range(1, fit + 1) if page % count == 0)

    @property
    def tile_bytes(self) -> int:
        """In the ring of weights."""
        if self.slab_bytes > MOST_SLAB_BYTES:
            return self.slab_bytes // 2
        return self.tile_slabs(TILE_BYTES) * self.slab_bytes

    @property
    def prefill_queries(self) -> int:
        """The (row, head) pairs in one job of a prompt."""
        return WIDE_QUERIES if self.is_wide else PREFILL_QUERIES

    @property
    def prefill_passes(self) -> int:
        """Each sums some of the values' dims."""
        return 1 if self.is_wide or self.padded_dims <= PREFILL_DIMS else 2


@dataclass(frozen=True, eq=False)
class CachedValues(State):
    """A cache's values, where they are appended by another op than its keys are."""

    cache: KvCache

    @property
    def size(self) -> int:
        return self.cache.size

    def shard(self, size: int) -> "CachedValues":
        return replace(self, cache=self.cache.shard(size))


@dataclass(frozen=True, eq=False)
class FixedState(State):
    """So many floats for each column of each sequence, which every step replaces.

    It is kept in blocks of columns, as cuda/recurrence/place.cuh says. At position 0 it counts as
    zeros, whatever its pages hold.
    """

    @property
    @abstractmethod
    def depth(self) -> int:
        """The floats of a column."""

    @property
    @abstractmethod
    def block_columns(self) -> int: ...

    @property
    @abstractmethod
    def step_bytes(self) -> int:
        """What a step must read and write for a sequence that decodes, without padding."""

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, self.block_columns)

    @property
    def block_bytes(self) -> int:
        return round_up(self.block_columns * self.depth * FLOAT_BYTES, ALIGN_BYTES)


@dataclass(frozen=True, eq=False)
class Tail(FixedState):
    """A value at its last `width` positions, for a convolution."""

    columns: int
    width: int

    @property
    def size(self) -> int:
        return self.columns

    @property
    def depth(self) -> int:
        return self.width

    @property
    def block_columns(self) -> int:
        return _TAIL_BLOCK_COLUMNS

    @property
    def step_bytes(self) -> int:
        """One position is written, and the others are read."""
        return self.columns * self.width * FLOAT_BYTES

    def shard(self, size: int) -> "Tail":
        return replace(self, columns=size)


@dataclass(frozen=True, eq=False)
class RecurrentState(FixedState):
    """For each head of a recurrence, a matrix [key_dim, value_dim]."""

    heads: int
    key_dim: int
    value_dim: int

    @property
    def size(self) -> int:
        return self.heads * self.value_dim

    @property
    def depth(self) -> int:
        return self.key_dim

    @property
    def block_columns(self) -> int:
        return self.value_dim

    @property
    def step_bytes(self) -> int:
        return 2 * self.size * self.key_dim * FLOAT_BYTES

    def shard(self, size: int) -> "RecurrentState":
        return replace(self, heads=size // self.value_dim)


@dataclass(frozen=True)
class StatePlace:
    page_group: int  # each has its own page table for every sequence
    offset_bytes: int  # within a page of that group
