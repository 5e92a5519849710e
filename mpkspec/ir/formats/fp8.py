"""FP8: a byte in e4m3 for each weight, and a scale for each 128 x 128 block."""

import math
from functools import cache
from typing import Any

import numpy as np

from mpkspec.errors import InputError
from mpkspec.ir.formats.base import Array, Coded, CodedFormat, PackingKernels

_BLOCK = 128
_LARGEST = np.float32(448)
_LEAST_SCALE = np.finfo(np.float32).smallest_normal  # which a block of zeros gets
_SCALE_LIMIT = 256  # a scale is packed times 2^120, which bfloat16 must still hold


@cache
def _dtype(name: str) -> Any:
    import ml_dtypes  # slow to import, and the debugger reads no weights

    return getattr(ml_dtypes, name)


def _bands(matrix: Array) -> list[Array]:
    return [matrix[first : first + _BLOCK] for first in range(0, len(matrix), _BLOCK)]


class Fp8(CodedFormat):
    """Codes are uint8, and scales float32."""

    def encode(self, name: str, matrix: Array) -> Coded:
        """The same bits as the kernel `encode_rows`. Scales round up, so nothing saturates."""
        starts = np.arange(0, matrix.shape[1], _BLOCK)
        codes = np.empty(matrix.shape, _dtype("float8_e4m3fn"))
        scales = np.empty((math.ceil(len(matrix) / _BLOCK), len(starts)), np.float32)
        for stored, into, own in zip(_bands(matrix), _bands(codes), scales, strict=True):
            band = stored.astype(np.float32)
            own[:] = np.maximum.reduceat(np.abs(band).max(axis=0), starts) / _LARGEST
            self.checked_scales(name, own)
            bits = np.maximum(own, _LEAST_SCALE).view(np.uint32)
            own.view(np.uint32)[:] = (bits + 0xFFFF) >> 16 << 16
            self.checked_scales(name, own)
            into[:] = band / np.repeat(own, _BLOCK)[: band.shape[1]]
        return Coded(codes.view(np.uint8), scales)

    def decode(self, coded: Coded) -> Array:
        of_code = np.arange(256, dtype=np.uint8).view(_dtype("float8_e4m3fn")).astype(np.float32)
        numbers = of_code[coded.codes]
        with np.errstate(over="ignore", invalid="ignore"):
            for band, scales in zip(_bands(numbers), coded.scales, strict=True):
                band *= np.repeat(scales, _BLOCK)[: band.shape[1]]
        return np.asarray(numbers)

    def checked_scales(self, name: str, scales: Array) -> Array:
        """Rounded to bfloat16, which changes only those that a checkpoint stores more finely."""
        if not np.isfinite(scales).all():
            raise InputError(f"`{name}` holds a NaN or an infinity, so a scale of it is not finite")
        rounded = scales.astype(_dtype("bfloat16")).astype(np.float32)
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
