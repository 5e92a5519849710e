"""How big things are in device memory. cuda/formats/ says where each element lies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from mpkspec.ir.formats import BF16, CodedFormat, Format
from mpkspec.ir.formats.base import Cut
from mpkspec.ir.values import Shard, Tensor, View

WARPS = 8  # that run tasks; others feed them
WORKERS = WARPS * 32
MAX_SEQUENCES = 256  # in a step, and on a device
MMA_COLUMNS = 8  # the N of one mma
CLUSTER_SMS = 2  # that share the input of a matmul of many rows
THIN_ROWS, THIN_BLOCKS = 32, 4  # of a job of a matmul whose warps split K
MEMORY_BOUND_ROWS = 128  # up to which reading the weights takes longer than multiplying them
MOST_RUN_ROWS = 64  # of a job whose wgmmas are so short that it waits once for several strips
MOST_K_PARTS, LEAST_PART_STRIPS = 16, 2  # where a matmul's K is split between SMs
PIECE_ROWS = 128  # of a prompt, that attend together
PREFILL_QUERIES = WARPS * 16  # in one job of attention
PREFILL_DIMS = 192  # the most of a head's result that one such job has registers for
WIDE_QUERIES = 32  # in one job of wide heads, whose dims the warps share out
BLOCK_ROWS = 16  # of a matrix: the M of one mma
STRIP_K = 64  # of a block, that a warp multiplies at once
BF16_BYTES = 2
TILE_BYTES = WARPS * BLOCK_ROWS * STRIP_K * BF16_BYTES
ALIGN_BYTES = 128  # of every buffer, and the unit of offsets in a task
SLAB_TOKENS = 16
MOST_SLAB_BYTES = 18_432  # in one tile: those of MLA. A larger slab comes in two
PAGE_TOKENS = 64
SEGMENT = 1024  # logits that one warp searches
LISTED = 1024  # contenders that the sampler can keep in shared memory


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def _cuts(pane: Tensor) -> list[Cut]:
    """Of a pane on each rank, or one for all where they hold the same."""
    (stored,), parts, k_share = pane.stored, [pane], 0
    if isinstance(pane, Shard):
        parts = [pane.of_rank(rank) for rank in range(pane.ranks)]
        k_share = pane.shape[1] if pane.axis else 0
    is_transposed = isinstance(parts[0], View) and parts[0].transposed
    crosses = stored.group[0] != stored.group[1] and is_transposed != stored.groups_transposed
    selections = (part.selections if isinstance(part, View) else () for part in parts)
    return [Cut(pane.shape[0], own, k_share, crosses) for own in selections]


@dataclass(frozen=True)
class Pack:
    """Weights as the device holds them.

    A vector is float32. Matrices are in one format, in blocks of BLOCK_ROWS rows that they share
    equally: each is a pane of the pack. A block is a run of its format's slices.
    Padding is zero. Experts' copies lie end to end.
    """

    tensors: tuple[Tensor, ...]

    @property
    def is_matrix(self) -> bool:
        return len(self.tensors[0].shape) == 2

    @cached_property
    def why_dequantised(self) -> str | None:
        """Why what is quantised here is held as the numbers that it stands for, in bfloat16."""
        format, *others = {stored.format for pane in self.tensors for stored in pane.stored}
        if others:
            other = "not quantised" if BF16 in (format, *others) else "in another format"
            return f"it is packed with a matrix that is {other}"
        if not isinstance(format, CodedFormat):
            return None
        cuts = (cut for pane in self.tensors for cut in _cuts(pane.copies[0]))
        return next(filter(None, map(format.why_not_hold, cuts)), None)

    @property
    def block_columns(self) -> int:
        """Output columns of each pane in a block."""
        return BLOCK_ROWS // len(self.tensors)

    @property
    def blocks(self) -> int:
        return ceil_div(self.tensors[0].shape[0], self.block_columns)

    @property
    def format(self) -> Format:
        return BF16 if self.why_dequantised else self.tensors[0].copies[0].stored[0].format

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


def worth_a_cluster(rows: int, of_experts: bool) -> bool:
    """Whether a matmul in a bucket of `rows` rows multicasts its input across a cluster.

    An expert gets only some of the rows, so it needs a larger bucket.
    """
    return rows > (MEMORY_BOUND_ROWS if of_experts else MOST_RUN_ROWS)
