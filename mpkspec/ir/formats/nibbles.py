"""What the 4-bit formats share. The device side is cuda/formats/nibbles.cuh."""

from abc import ABC
from dataclasses import dataclass

import numpy as np

from mpkspec.errors import InputError
from mpkspec.ir.formats.base import Array, CodedFormat, refuse_non_finite

SLICE_K, CODES_BYTES = 256, 2048


@dataclass(frozen=True, kw_only=True)
class NibbleFormat(CodedFormat, ABC):
    """A group is a run of one row. Codes are uint8."""

    bits: int = 4
    slice_k: int = SLICE_K
    scale_limit: float  # which the scales that a device holds stay under

    def padded(self, matrix: Array) -> Array:
        """[rows, groups, K of a group], with zeros after the last column."""
        if missing := -matrix.shape[1] % self.group[1]:
            matrix = np.pad(matrix, [(0, 0), (0, missing)])
        return matrix.reshape(len(matrix), -1, self.group[1])

    def in_groups(self, name: str, matrix: Array) -> Array:
        """As `padded`, in float32, of numbers to quantise."""
        groups = self.padded(matrix.astype(np.float32, order="C"))
        refuse_non_finite(name, groups)
        return groups

    @staticmethod
    def in_rows(groups: Array, columns: int) -> Array:
        return groups.reshape(len(groups), -1)[:, :columns]

    @staticmethod
    def with_low_bytes(floats: Array, low: Array) -> Array:
        """For the kernels. 16 significant bits are left, which hold any float16 or bfloat16."""
        bits = floats.astype(np.float32).view(np.uint32)
        return np.asarray((bits + 0x80) >> 8 << 8 | low.astype(np.uint32)).view(np.float32)

    def checked_scales(self, name: str, scales: Array) -> Array:
        refuse_non_finite(name, scales)
        if (largest := np.abs(scales).max()) >= self.scale_limit:
            raise InputError(
                f"`{name}` has a scale of {largest:g}, and {self.name.upper()} scales must be "
                f"under {self.scale_limit:g}; to load it as it is, list it under `quantize: except`"
            )
        return scales
