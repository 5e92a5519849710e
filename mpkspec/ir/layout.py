"""How big things are in device memory. cuda/formats/ says where each element lies."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from mpkspec.ir.formats import BF16, FP8, Format
from mpkspec.ir.values import Selection, Shard, Tensor, View, selected
from mpkspec.schema.document import FP8_BLOCK

WARPS = 8  # that run tasks; others feed them
WORKERS = WARPS * 32
MAX_SEQUENCES = 256  # in a step, and on a device
MMA_COLUMNS = 8  # the N of one mma
PIECE_ROWS = 128  # of a prompt, that attend together
PREFILL_QUERIES = WARPS * 16  # in one job of attention
BLOCK_ROWS = 16  # of a matrix: the M of one mma
STRIP_K = 64  # of a block, that a warp multiplies at once
BF16_BYTES = 2
TILE_BYTES = WARPS * BLOCK_ROWS * STRIP_K * BF16_BYTES
FP8_SCALE_ROWS = 8  # of a block, that share a scale
FP8_SCALE_LIMIT = 256  # a scale is packed times 2^120, which bfloat16 must still hold
ALIGN_BYTES = 128  # of every buffer, and the unit of offsets in a task
SLAB_TOKENS = 16
PAGE_TOKENS = 64


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


@lru_cache  # layers repeat
def _runs_lie_in_blocks(selections: tuple[Selection, ...], rows: int) -> bool:
    firsts = np.arange(0, rows, FP8_SCALE_ROWS)
    lasts = np.minimum(firsts + FP8_SCALE_ROWS, rows) - 1
    first_blocks, last_blocks = (selected(selections, own) // FP8_BLOCK for own in (firsts, lasts))
    return np.array_equal(first_blocks, last_blocks)


def _keeps_scales_together(pane: Tensor) -> bool:
    """Whether each run of rows that shares a packed scale lies in one stored block."""
    if isinstance(pane, Shard):
        return all(_keeps_scales_together(pane.of_rank(rank)) for rank in range(pane.ranks))
    return not isinstance(pane, View) or _runs_lie_in_blocks(pane.selections, pane.shape[0])


@dataclass(frozen=True)
class Pack:
    """Weights as the device holds them.

    A vector is float32. Matrices are bfloat16 or FP8, in blocks of BLOCK_ROWS rows that they share
    equally: each is a pane of the pack. A block is a run of its format's slices.
    Padding is zero. Experts' copies lie end to end.
    """

    tensors: tuple[Tensor, ...]

    @property
    def is_matrix(self) -> bool:
        return len(self.tensors[0].shape) == 2

    @cached_property
    def why_not_fp8(self) -> str | None:
        """What is quantised in such a pack is held as the numbers that it stands for."""
        if not all(stored.is_quantised for pane in self.tensors for stored in pane.stored):
            return "it is packed with a matrix that is not quantised"
        panes = [pane.copies[0] for pane in self.tensors]
        if any(isinstance(p, Shard) and p.axis and p.shape[1] % FP8_BLOCK for p in panes):
            return f"a rank's share of its K is no multiple of {FP8_BLOCK}"
        if not all(map(_keeps_scales_together, panes)):
            return f"a split puts two blocks of scales in one run of {FP8_SCALE_ROWS} rows"
        return None

    @property
    def is_fp8(self) -> bool:
        return self.why_not_fp8 is None

    @property
    def block_columns(self) -> int:
        """Output columns of each pane in a block."""
        return BLOCK_ROWS // len(self.tensors)

    @property
    def blocks(self) -> int:
        return ceil_div(self.tensors[0].shape[0], self.block_columns)

    @property
    def format(self) -> Format:
        return FP8 if self.is_fp8 else BF16

    @property
    def padded_k(self) -> int:
        return round_up(self.tensors[0].shape[1], STRIP_K)

    def bytes_of(self, k: int) -> int:
        """For so much of one block."""
        return ceil_div(k, self.format.slice_k) * self.format.slice_bytes

    @property
    def tile_bytes(self) -> int:
        return WARPS * self.format.slice_bytes

    @property
    def block_bytes(self) -> int:
        return self.bytes_of(self.padded_k)

    @property
    def bytes(self) -> int:
        return len(self.tensors[0].copies) * self.copy_bytes

    @property
    def copy_bytes(self) -> int:
        if self.is_matrix:
            return round_up(self.blocks * self.block_bytes, ALIGN_BYTES)
        return round_up(self.tensors[0].elements * 4, ALIGN_BYTES)


@dataclass(frozen=True)
class Buffer:
    """A value's place among the activations: [rows, ranks, stride].

    With many rows, one in bfloat16 lies as tensor cores take it; see cuda/kernel/buffers.cuh.
    """

    offset_bytes: int
    rows: int
    stride: int
    dtype: Literal["float", "bf16"]
    ranks: int = 1

    @property
    def bytes(self) -> int:
        return self.rows * self.ranks * self.stride * (4 if self.dtype == "float" else BF16_BYTES)
