"""FP8: a byte in e4m3 for each weight, and a scale for each 128 x 128 block or for each row."""

import numpy as np

from mpkspec.errors import InputError
from mpkspec.ir.formats.base import (
    MOST_E4M3,
    Array,
    Coded,
    CodedFormat,
    PackingKernels,
    e4m3_numbers,
    ml_dtype,
    refuse_non_finite,
    rounded_up_to_bf16,
)

_BLOCK = 128  # also the rows that are worked on at once
_WHOLE_ROW = 1 << 40
_SCALE_LIMIT = 256  # a scale is packed times 2^120, which bfloat16 must still hold


def _bands(matrix: Array, rows: int = _BLOCK) -> list[Array]:
    return [matrix[first : first + rows] for first in range(0, len(matrix), rows)]


class Fp8(CodedFormat):
    """Codes are uint8, and scales float32."""

    def _of_weights(self, scales: Array, columns: int) -> Array:
        """Those of a band, in a shape that broadcasts to it."""
        return scales if scales.shape[1] == 1 else scales.repeat(self.group[1], 1)[:, :columns]

    def encode(self, name: str, matrix: Array) -> Coded:
        """The same bits as the kernels. Scales round up, so nothing saturates."""
        starts = np.arange(0, matrix.shape[1], self.group[1])
        codes, scales = np.empty(matrix.shape, ml_dtype("float8_e4m3fn")), []
        for stored, into in zip(_bands(matrix), _bands(codes), strict=True):
            sizes = np.abs(band := stored.astype(np.float32))
            sizes = sizes.max(axis=0, keepdims=True) if self.group[0] > 1 else sizes
            refuse_non_finite(name, largest := np.maximum.reduceat(sizes, starts, axis=1))
            scales.append(self.checked_scales(name, rounded_up_to_bf16(largest / MOST_E4M3)))
            into[:] = band / self._of_weights(scales[-1], band.shape[1])
        return Coded(codes.view(np.uint8), np.concatenate(scales))

    def decode(self, coded: Coded) -> Array:
        numbers, scales = e4m3_numbers()[coded.codes], _bands(coded.scales, _BLOCK // self.group[0])
        with np.errstate(over="ignore", invalid="ignore"):
            for band, own in zip(_bands(numbers), scales, strict=True):
                band *= self._of_weights(own, band.shape[1])
        return np.asarray(numbers)

    def checked_scales(self, name: str, scales: Array) -> Array:
        """Rounded to bfloat16, which changes only those that a checkpoint stores more finely."""
        refuse_non_finite(name, scales)
        rounded = scales.astype(ml_dtype("bfloat16")).astype(np.float32)
        if (largest := np.abs(rounded).max()) >= _SCALE_LIMIT:
            raise InputError(
                f"`{name}` has a block with a scale of {largest:g}, and FP8 scales must be under "
                f"{_SCALE_LIMIT}; to load it as it is, list it under `quantize: except`"
            )
        return rounded


FP8 = Fp8(
    name="fp8",
    bits=8,
    group=(_BLOCK, _BLOCK),
    group_bytes=2,
    scale_rows=8,
    header="formats/fp8.cuh",
    device_type="Fp8",
    slice_k=128,
    slice_bytes=2048 + 16,  # the codes, and their scales
    slice_registers=20,
    kernels=PackingKernels("formats/fp8_pack.cuh", "find_maxima", "encode_rows", "pack_codes"),
)
FP8_ROWS = Fp8(
    name="fp8-row",
    bits=8,
    group=(1, _WHOLE_ROW),
    group_bytes=2,
    header="formats/fp8_rows.cuh",
    device_type="Fp8Rows",
    slice_k=128,
    slice_bytes=2048 + 32,
    slice_registers=20,
    kernels=PackingKernels(
        "formats/fp8_rows_pack.cuh", "find_row_maxima", "encode_by_row", "pack_by_row"
    ),
)
