"""A weight format that mpkspec knows nothing of: int8, with a scale for each row of a slice.

This module and toy_format.cuh are the whole of it.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

from mpkspec.ir.formats.base import Coded, CodedFormat, as_fragments


class ToyInt8(CodedFormat):
    def encode(self, name, matrix):
        """A scale is the least power of two over 1/127 of its group's largest magnitude."""
        matrix, columns = matrix.astype(np.float32), matrix.shape[1]
        largest = np.maximum.reduceat(np.abs(matrix), np.arange(0, columns, 64), axis=1)
        scales = np.ldexp(np.float32(1), np.frexp(largest / 127)[1])
        return Coded(np.rint(matrix / scales.repeat(64, 1)[:, :columns]).astype(np.int8), scales)

    def decode(self, coded):
        return coded.codes * coded.scales.repeat(64, 1)[:, : coded.codes.shape[1]]

    def pack(self, codes, scales):
        slices = codes.shape[:2]
        pairs = scales.astype(ml_dtypes.bfloat16).reshape(*slices, 2, 8).swapaxes(2, 3)
        parts = (np.ascontiguousarray(part) for part in (as_fragments(codes), pairs))
        return np.concatenate([x.reshape(*slices, -1).view(np.uint8) for x in parts], axis=2)


TOY = ToyInt8(
    name="toy",
    bits=8,
    group=(1, 64),
    group_bytes=2,
    header="toy_format.cuh",
    header_folder=Path(__file__).parent,
    device_type="ToyInt8",
    slice_k=64,
    slice_bytes=16 * 64 + 16 * 2,
    slice_registers=9,
)
