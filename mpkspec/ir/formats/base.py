"""What a format says about itself on the host. cuda/formats/bf16.cuh describes the other half."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mpkspec.errors import InputError
from mpkspec.ir.selection import Selection, selected

Array = NDArray[Any]
Group = tuple[int, int]  # the rows and the columns that share scales

MOST_E4M3 = np.float32(448)

_FIRST_MADE: dict["Format", "Format"] = {}  # of each set of equal formats


def _interned(cls: type["Format"], fields: dict[str, Any]) -> "Format":
    return _FIRST_MADE[cls(**fields)]


@dataclass(frozen=True, kw_only=True)
class Format:
    """How the matmuls and the loaders see a matrix: as blocks of 16 rows, each a run of slices."""

    name: str
    bits: int  # of a weight, without any scales
    header: str  # as a kernel includes it
    header_folder: Path | None = None  # that it lies under, if not cuda/
    device_type: str  # which the header defines
    slice_k: int  # the least K of a block that can be copied on its own; a multiple of 64
    slice_bytes: int  # with any scales; a multiple of 16
    slice_registers: int  # that a lane needs to hold one
    gains_from_register_tiles: bool = False  # decoding each tile in line makes for long code

    def __post_init__(self) -> None:
        _FIRST_MADE.setdefault(self, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Formats are compared with `is`, so unpickling or copying one must not make another."""
        return _interned, (type(self), vars(self))

    @property
    def packing_header(self) -> str | None:
        """That has the kernels which fill its packs, if it has any of its own."""
        return None

    def element_bytes(self, shape: tuple[int, ...]) -> float:
        """What the floor counts for a weight of a matrix [N, K]: no padding, and no scale twice."""
        return self.bits / 8


@dataclass(frozen=True)
class Coded:
    """Rows of a matrix, from the start of a group. Groups at the edges may be partial."""

    codes: Array  # [rows, columns], an element for each weight however few its bits
    scales: Array  # [groups down, groups across, ...]; further axes may hold zero points

    def transposed(self) -> "Coded":
        return Coded(self.codes.T, self.scales.swapaxes(0, 1))


class Cut(NamedTuple):
    """How a matrix that the device holds is taken from a stored one."""

    rows: int
    selections: tuple[Selection, ...]
    k_share: int  # of a rank, or 0 where each has all of K
    crosses_groups: bool  # its K runs along the axis that the groups take for N


class PackingKernels(NamedTuple):
    """They quantise and pack on the device, and take the arguments of formats/fp8_pack.cuh."""

    header: str
    find_maxima: str
    encode: str
    pack: str


@dataclass(frozen=True, kw_only=True)
class CodedFormat(Format, ABC):
    """A code for each weight, and scales for each group of them.

    It fills a pack with its `kernels` if it has any, and otherwise with `pack`, on the host.
    """

    group: Group  # of a matrix [N, K]
    group_bytes: float  # of one group's scales
    scale_rows: int = 1  # of a packed block, that share one copy of their scales
    kernels: PackingKernels | None = None

    def fitted(self, find_largest: Callable[[], float]) -> Self:
        """What encodes one matrix, for a format that needs its largest magnitude first."""
        return self

    @abstractmethod
    def encode(self, name: str, matrix: Array) -> Coded:
        """Quantises rows of a matrix [N, K], of any float type. `name` is for an InputError."""

    @abstractmethod
    def decode(self, coded: Coded) -> Array:
        """The numbers that the weights become, in float32."""

    def pack(self, codes: Array, scales: Array) -> Array:
        """The bytes [blocks, slices, slice_bytes], as the device type reads them.

        `codes` are [blocks, slices, 16, slice_k], and `scales` are those of each row:
        [blocks, slices, 16, slice_k / scale_k, ...]. Padding is zero in both.
        """
        raise NotImplementedError(f"the format {self.name} needs either `pack` or `kernels`")

    def checked_scales(self, name: str, scales: Array) -> Array:
        """Of a float32 for each group. Raises an InputError for any that the device cannot hold."""
        return scales

    def staged_scales(self, name: str, scales: Array) -> Array:
        """Those of a `Coded`, checked, as the float32 for each group that `kernels` take."""
        return self.checked_scales(name, scales)

    @property
    def packing_header(self) -> str | None:
        return self.kernels.header if self.kernels else None

    @property
    def kernel_settings(self) -> tuple[np.generic, ...]:
        """Further arguments, for each of the `kernels`."""
        return ()

    @property
    def scale_k(self) -> int:
        """The K of a slice that shares scales. Each slice has its own copy of a longer group's."""
        return min(self.group[1], self.slice_k)

    def element_bytes(self, shape: tuple[int, ...]) -> float:
        return self.bits / 8 + count_groups(shape, self.group) * self.group_bytes / math.prod(shape)

    def why_not_hold(self, cut: Cut) -> str | None:
        """With a reason, the device holds the numbers that the weights become, in bfloat16."""
        if cut.crosses_groups:
            return "it is used both as it is stored and transposed"
        if cut.k_share % self.scale_k:
            return f"a rank's share of its K is no multiple of {self.scale_k}"
        if not _runs_lie_in_groups(cut.selections, cut.rows, self.scale_rows, self.group[0]):
            return f"a split puts two blocks of scales in one run of {self.scale_rows} rows"
        return None


@cache
def ml_dtype(name: str) -> Any:
    import ml_dtypes  # slow to import, and the debugger reads no weights

    return getattr(ml_dtypes, name)


@cache
def e4m3_numbers() -> Array:
    """What each FP8 code stands for, in float32."""
    return np.asarray(np.arange(256, dtype=np.uint8).view(ml_dtype("float8_e4m3fn")), np.float32)


def refuse_non_finite(name: str, numbers: Array) -> None:
    if not np.isfinite(numbers).all():
        raise InputError(f"`{name}` holds a NaN or an infinity, so a scale of it is not finite")


def rounded_up_to_bf16(scales: Array) -> Array:
    """In float32. None is then zero or subnormal."""
    bits = np.maximum(scales.astype(np.float32), np.finfo(np.float32).smallest_normal)
    return np.asarray((bits.view(np.uint32) + 0xFFFF) >> 16 << 16).view(np.float32)


def count_groups(shape: tuple[int, ...], group: Group) -> int:
    return math.prod(math.ceil(side / own) for side, own in zip(shape, group, strict=True))


@lru_cache  # layers repeat
def _runs_lie_in_groups(
    selections: tuple[Selection, ...], rows: int, run_rows: int, group_rows: int
) -> bool:
    if run_rows == 1:
        return True
    firsts = np.arange(0, rows, run_rows)
    lasts = np.minimum(firsts + run_rows, rows) - 1
    first_groups, last_groups = (selected(selections, own) // group_rows for own in (firsts, lasts))
    return np.array_equal(first_groups, last_groups)


def as_fragments(matrices: Array) -> Array:
    """[..., 16, K] as [..., K / 16, 32 lanes, 8], as `fragment_index` in formats/layout.cuh has it.

    A lane's eight are its four registers of an mma's A operand. Registers 0 and 2 belong to the
    row `lane / 4`, and 1 and 3 to the row eight below.
    """
    *outer, _, k = matrices.shape
    # lower eight rows?, row; fragment, second eight of K?, lane of the row, odd k?
    split = matrices.reshape(-1, 2, 8, k // 16, 2, 4, 2)
    return split.transpose(0, 3, 2, 5, 4, 1, 6).reshape(*outer, k // 16, 32, 8)
