"""Reads FP8: `X` in e4m3, with a scale for each block, each row or all of it, which multiplies."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.quantised.coded_entry import CodedEntry
from mpkspec.checkpoint.tensor_files import E4M3, E8M0, FLOATS, Entry
from mpkspec.errors import InputError
from mpkspec.ir.formats import FP8, FP8_ROWS
from mpkspec.ir.formats.base import Coded, CodedFormat
from mpkspec.ir.layout import ceil_div

# The first is Qwen's and DeepSeek's; the second that of compressed-tensors and ModelOpt.
SCALES_SUFFIXES = "_scale_inv", "_scale"
_EXPONENTS = E8M0, "U8"  # ue8m0, which some save as plain bytes


@dataclass(frozen=True)
class _Scaled(CodedEntry):
    codes: Entry
    scales: Entry  # [..., blocks down, blocks across], or [..., 1, 1]

    def item(self, index: int) -> "_Scaled":
        codes, scales = (entry.item(self.start + index) for entry in (self.codes, self.scales))
        return _Scaled(self.source, self.shape[1:], self.dtype, codes, scales, format=self.format)

    def stored_rows(self, first: int, last: int) -> Coded:
        top, bottom = first // self.format.group[0], ceil_div(last, self.format.group[0])
        scales = self.scales.rows(*((0, 1) if self.scales.shape == (1, 1) else (top, bottom)))
        if self.scales.dtype in _EXPONENTS:
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        blocks = bottom - top, ceil_div(self.shape[1], self.format.group[1])
        of_blocks = np.broadcast_to(scales, blocks).astype(np.float32, order="C")
        return Coded(self.codes.rows(first, last), of_blocks)

    def check(self, name: str, coded: Coded) -> None:
        """The kernel would read a NaN's code as 480."""
        super().check(name, coded)
        if coded.codes.max() == 0xFF or coded.codes.view(np.int8).max() == 0x7F:
            raise InputError(f"`{name}` holds a NaN")


def _as_grid(scales: Entry, codes: Entry) -> tuple[Entry, CodedFormat]:
    """Reshapes the scales to as many axes as the matrix has, and says which format they imply."""
    *stack, rows, columns = codes.shape
    down, across = map(ceil_div, (rows, columns), FP8.group)
    outer, own = scales.shape[: len(stack)], scales.shape[len(stack) :]
    if outer == tuple(stack) and math.prod(own) == 1:
        return replace(scales, shape=(*stack, 1, 1)), FP8
    if outer == tuple(stack) and own in ((down, across), (down, 1, across, 1)):  # or ModelOpt's
        return replace(scales, shape=(*stack, down, across)), FP8
    if outer == tuple(stack) and own in ((rows,), (rows, 1)):
        return replace(scales, shape=(*stack, rows, 1)), FP8_ROWS
    raise InputError(
        f"`{scales.source}` is {list(scales.shape)}, but a matrix of {list(codes.shape)} needs "
        f"{[*stack, down, across]}: a scale for each {FP8.group[0]} x {FP8.group[1]} block, or "
        "else one for each row or one for all"
    )


def with_scales(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """With one entry in place of each matrix and its scales."""
    offered = dict(entries)
    for name, codes in entries.items():
        scales = next((entries[n] for end in SCALES_SUFFIXES if (n := name + end) in entries), None)
        if codes.dtype != E4M3 or len(codes.shape) < 2 or scales is None:
            continue
        grid, format = _as_grid(scales, codes)
        if scales.dtype not in (*FLOATS, *_EXPONENTS):
            raise InputError(
                f"`{scales.source}` is {scales.dtype}, not bfloat16, float16, float32 or ue8m0"
            )
        del offered[scales.source]
        offered[name] = _Scaled(name, codes.shape, "F32", codes, grid, format=format)
    return offered


def check_scales(entries: Iterable[Entry], settings: Mapping[str, Any]) -> None:
    """Refuses scales that are not of the kind that the `quantization_config` announces."""
    for entry in entries:
        if not isinstance(entry, _Scaled):
            continue
        scales, codes = entry.scales, entry.codes
        if scales.dtype == "U8" and settings.get("scale_fmt") != "ue8m0":
            raise InputError(
                f"`{scales.source}` is U8, not bfloat16, float16 or float32, "
                "and the config has no `scale_fmt: ue8m0`"
            )
        blocks = tuple(map(ceil_div, codes.shape[-2:], FP8.group))
        if settings.get("weight_block_size") and scales.shape[-2:] != blocks:
            own = "one number" if entry.format is FP8 else "a scale for each row"
            raise InputError(
                f"`{scales.source}` is {own}, but the config has a scale for each block"
            )
