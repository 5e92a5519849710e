"""What a layer keeps between steps. Allocation, the floor and sharding all follow from it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from mpkspec.ir.layout import BF16_BYTES, PAGE_TOKENS, SLAB_TOKENS, round_up
from mpkspec.ir.values import visible


@dataclass(frozen=True, eq=False)
class State(ABC):
    """Kept in pages of PAGE_TOKENS tokens. States with one window share their page tables."""

    name: str
    window: int | None  # the tokens that one sees, itself among them; None for all

    @property
    @abstractmethod
    def size(self) -> int:
        """The columns by which tasks divide it."""

    @property
    @abstractmethod
    def page_bytes(self) -> int:
        """Its share of a page, with any padding."""

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """What a step must read for each token that a row sees, without padding."""

    @abstractmethod
    def shard(self, size: int) -> "State":
        """What a rank keeps that has `size` of the columns."""

    def visible(self, context: float) -> float:
        return visible(context, self.window)


@dataclass(frozen=True, eq=False)
class KvCache(State):
    """The keys and values of one attention op. cuda/attention/cache.cuh says where each lies."""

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
        return self.heads * self.head_page_bytes

    @property
    def token_bytes(self) -> int:
        return 2 * self.size * BF16_BYTES

    def shard(self, size: int) -> "KvCache":
        return replace(self, heads=size // self.head_dim)

    def tile_slabs(self, tile_bytes: int) -> int:
        """As many as fit a tile, and divide a page."""
        fit, page = tile_bytes // self.slab_bytes, PAGE_TOKENS // SLAB_TOKENS
        return max(count for count in range(1, fit + 1) if page % count == 0)


@dataclass(frozen=True)
class StatePlace:
    page_group: int  # each has its own page table for every sequence
    offset_bytes: int  # within a page of that group
