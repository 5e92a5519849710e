"""Reads MXFP4 and NVFP4: codes in e2m1, two to a byte, of which the low half comes first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NoReturn, Self

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.quantised.coded_entry import CodedEntry, expect, nibbles_of
from mpkspec.checkpoint.tensor_files import E4M3, E8M0, FLOATS, Entry
from mpkspec.errors import InputError
from mpkspec.ir.formats import MXFP4, NVFP4
from mpkspec.ir.formats.base import Coded
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.values import Array

_GROUP = MXFP4.group[1]
# Of a whole NVFP4 matrix, and whether it divides: ModelOpt's, and that of compressed-tensors.
_MATRIX_SCALES = {"weight_scale_2": False, "weight_global_scale": True}


def _powers_of_two(exponents: Array) -> Array:
    return np.asarray(exponents.view(ml_dtypes.float8_e8m0fnu), np.float32)


@dataclass(frozen=True)
class _Experts(CodedEntry):
    """MXFP4 as gpt-oss has it. Its shape is [..., in, out], as in bfloat16."""

    blocks: Entry  # [..., out, in / 32, 16]
    scales: Entry  # [..., out, in / 32]

    def item(self, index: int) -> Self:
        blocks, scales = (own.item(self.start + index) for own in (self.blocks, self.scales))
        return replace(self, shape=self.shape[1:], start=0, blocks=blocks, scales=scales)

    def stored_rows(self, first: int, last: int) -> Coded:
        outputs, groups = self.shape[1], slice(first // _GROUP, ceil_div(last, _GROUP))
        blocks, scales = (entry.rows(0, outputs)[:, groups] for entry in (self.blocks, self.scales))
        codes = nibbles_of(blocks.reshape(outputs, -1))[:, : last - first]
        return Coded(codes, _powers_of_two(scales)).transposed()

    def rows(self, first: int, last: int) -> Array:
        return super().rows(first, last).astype(ml_dtypes.bfloat16, copy=False)


@dataclass(frozen=True)
class _Matrix(CodedEntry):
    codes: Entry  # [N, K / 2]
    scales: Entry  # [N, groups]
    matrix_scale: Entry | None = None
    divides: bool = False

    def item(self, index: int) -> NoReturn:
        raise InputError(f"`{self.source}` is one matrix, and not a stack of them")

    def stored_rows(self, first: int, last: int) -> Coded:
        codes, scales = nibbles_of(self.codes.rows(first, last)), self.scales.rows(first, last)
        if self.matrix_scale is None:
            return Coded(codes, _powers_of_two(scales))
        own = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        whole = self.matrix_scale.rows(0, 1).astype(np.float32)
        with np.errstate(divide="ignore", over="ignore"):
            whole = np.broadcast_to(1 / whole if self.divides else whole, own.shape)
        return Coded(codes, np.stack([own, whole], axis=2))


def _experts(stem: str, rest: dict[str, Entry]) -> CodedEntry:
    """Removes the stack's blocks and scales from `rest`."""
    blocks, scales = rest.pop(f"{stem}_blocks"), rest.pop(f"{stem}_scales")
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _GROUP // 2):
        raise InputError(
            f"`{blocks.source}` is {list(blocks.shape)} and its scales are {list(scales.shape)}, "
            "but MXFP4 needs [experts, out, groups, 16] and [experts, out, groups]"
        )
    experts, outputs, groups = scales.shape
    shape = (experts, groups * _GROUP, outputs)
    return _Experts(blocks.source, shape, "BF16", blocks, scales, format=MXFP4, transposed=True)


def _matrix(name: str, module: str, rest: dict[str, Entry]) -> CodedEntry:
    codes = expect(rest, name, ["U8"], (None, None))
    shape, of_groups = (codes.shape[0], codes.shape[1] * 2), f"{module}weight_scale"
    format = NVFP4 if rest[of_groups].dtype == E4M3 else MXFP4
    groups = shape[0], ceil_div(shape[1], format.group[1])
    scales = expect(rest, of_groups, ["U8", E8M0, E4M3], groups)
    if format is MXFP4:
        return _Matrix(name, shape, "F32", codes, scales, format=format)
    for end, divides in _MATRIX_SCALES.items():
        if own := rest.get(module + end):
            whole = expect(rest, own.source, FLOATS, (1,) if own.shape else ())
            scale = replace(whole, shape=(1,))
            return _Matrix(name, shape, "F32", codes, scales, scale, divides, format=format)
    usual, other = (f"`{module}{end}`" for end in _MATRIX_SCALES)
    raise InputError(f"`{name}` is NVFP4, but its scale, {usual}, is missing, and so is {other}")


def with_fp4(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """With one entry in place of each matrix, or stack of them, and its scales."""
    offered = dict(entries)

    def dtype_of(name: str) -> str | None:
        return entries[name].dtype if name in entries else None

    for name in (name for name in entries if dtype_of(name) == "U8"):
        stem, last = name.removesuffix("_blocks"), name.rpartition(".")[2]
        module = name.removesuffix(last)
        is_matrix = last == "weight" or (
            last == "weight_packed" and not dtype_of(f"{module}weight")
        )
        if stem not in entries and dtype_of(f"{stem}_scales") == "U8":
            offered[stem] = _experts(stem, offered)
        elif is_matrix and dtype_of(f"{module}weight_scale"):
            offered[f"{module}weight"] = _matrix(name, module, offered)
    return offered
