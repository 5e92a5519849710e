"""Reads FP8 as Qwen's checkpoints spell it: `X` in e4m3, and its scales in `X_scale_inv`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkspec.checkpoint.quantised.coded_entry import CodedEntry
from mpkspec.checkpoint.tensor_files import E4M3, FLOATS, Entry
from mpkspec.errors import InputError
from mpkspec.ir.formats import FP8
from mpkspec.ir.formats.base import Coded
from mpkspec.ir.layout import ceil_div

SCALES_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class _Scaled(CodedEntry):
    codes: Entry
    scales: Entry

    def item(self, index: int) -> "_Scaled":
        codes, scales = (entry.item(self.start + index) for entry in (self.codes, self.scales))
        return _Scaled(self.source, self.shape[1:], self.dtype, codes, scales, format=FP8)

    def stored_rows(self, first: int, last: int) -> Coded:
        scales = self.scales.rows(first // FP8.group[0], ceil_div(last, FP8.group[0]))
        return Coded(self.codes.rows(first, last), scales.astype(np.float32))

    def check(self, name: str, coded: Coded) -> None:
        """The kernel would read a NaN's code as 480."""
        super().check(name, coded)
        if coded.codes.max() == 0xFF or coded.codes.view(np.int8).max() == 0x7F:
            raise InputError(f"`{name}` holds a NaN")


def with_scales(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """With one entry in place of each matrix and its scales."""
    offered = dict(entries)
    for name, codes in entries.items():
        scales = entries.get(name + SCALES_SUFFIX)
        if codes.dtype != E4M3 or len(codes.shape) < 2 or scales is None:
            continue
        needed = (*codes.shape[:-2], *map(ceil_div, codes.shape[-2:], FP8.group))
        if scales.shape != needed:
            raise InputError(
                f"`{scales.source}` is {list(scales.shape)}, but a matrix of {list(codes.shape)} "
                f"needs {list(needed)}: a scale for each {FP8.group[0]} x {FP8.group[1]} block"
            )
        if scales.dtype not in FLOATS:
            raise InputError(
                f"`{scales.source}` is {scales.dtype}, not bfloat16, float16 or float32"
            )
        del offered[scales.source]
        offered[name] = _Scaled(name, codes.shape, "F32", codes, scales, format=FP8)
    return offered
