"""What a layer keeps between steps. Allocation, the floor and sharding all follow from it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from mpkspec.ir.layout import ALIGN_BYTES, BF16_BYTES, PAGE_TOKENS, SLAB_TOKENS, ceil_div, round_up
from mpkspec.ir.values import visible

FLOAT_BYTES = 4
_TAIL_BLOCK_COLUMNS = 128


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
    """The keys and values of one attention op. cuda/attention/cache.cuh says where each lies.

    A page holds PAGE_TOKENS tokens. Caches with one window share their page tables.
    """

    window: int | None  # the tokens that one sees, itself among them; None for all
    heads: int
    head_dim: int

    @property
    def size(self) -> int:
        return self.heads * self.head_dim

    @property
    def padded_dims(self) -> int:
        """Of a head, in whole Ks of one mma."""
        return round_up(self.head_dim, 16)

    @property
    def slab_bytes(self) -> int:
        """The keys and values of one head for SLAB_TOKENS tokens."""
        return 2 * SLAB_TOKENS * self.padded_dims * BF16_BYTES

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
        return 2 * self.size * BF16_BYTES

    def visible(self, context: float) -> float:
        return visible(context, self.window)

    def shard(self, size: int) -> "KvCache":
        return replace(self, heads=size // self.head_dim)

    def tile_slabs(self, tile_bytes: int) -> int:
        """As many as fit a tile, and divide a page."""
        fit, page = tile_bytes // self.slab_bytes, PAGE_TOKENS // SLAB_TOKENS
        return max(count for count in range(1, fit + 1) if page % count == 0)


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
