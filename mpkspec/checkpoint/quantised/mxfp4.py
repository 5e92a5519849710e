"""MXFP4 matrices: 4-bit floats, two to a byte, in groups of 32 that share a power of two."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.tensor_files import Entry
from mpkspec.errors import InputError
from mpkspec.ir.values import Array

_GROUP = 32
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_EXPONENT_BIAS = 127


@cache
def _pairs() -> Array:
    """At `scale << 8 | byte`, the byte's two numbers in bfloat16, the low half's first."""
    numbers, byte = np.concatenate([_MAGNITUDES, -_MAGNITUDES]), np.arange(256)
    halves = np.stack([numbers[byte & 15], numbers[byte >> 4]], axis=1)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(halves, (byte - _EXPONENT_BIAS)[:, None, None])
    return np.asarray(scaled.astype(ml_dtypes.bfloat16).view(np.uint32).reshape(-1))


@dataclass(frozen=True)
class _Dequantised(Entry):
    """Its shape is [..., in, out]."""

    blocks: Entry  # [..., out, in / 32, 16]
    scales: Entry  # [..., out, in / 32]

    def item(self, index: int) -> Entry:
        blocks, scales = self.blocks.item(index), self.scales.item(index)
        return _Dequantised(self.source, self.shape[1:], self.dtype, blocks, scales)

    def rows(self, first: int, last: int) -> Array:
        if len(self.shape) > 2:
            return np.stack([self.item(i).rows(0, self.shape[1]) for i in range(first, last)])
        outputs, groups = self.shape[1], slice(first // _GROUP, -(-last // _GROUP))
        blocks, scales = (entry.rows(0, outputs)[:, groups] for entry in (self.blocks, self.scales))
        pairs = _pairs()[scales.astype(np.uint16)[..., None] << 8 | blocks]
        numbers = pairs.reshape(outputs, -1).view(ml_dtypes.bfloat16)
        return np.asarray(numbers[:, first % _GROUP :][:, : last - first].T)


def dequantised(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """With `X` in place of each pair of byte tensors `X_blocks` and `X_scales`."""
    offered = dict(entries)
    for name, blocks in entries.items():
        stem = name.removesuffix("_blocks")
        scales = entries.get(f"{stem}_scales")
        if stem == name or stem in entries or not scales or {blocks.dtype, scales.dtype} != {"U8"}:
            continue
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _GROUP // 2):
            raise InputError(
                f"`{name}` is {list(blocks.shape)} and its scales are {list(scales.shape)}, "
                "but MXFP4 needs [experts, out, groups, 16] and [experts, out, groups]"
            )
        experts, outputs, groups = scales.shape
        del offered[name], offered[scales.source]
        shape = (experts, groups * _GROUP, outputs)
        offered[stem] = _Dequantised(name, shape, "BF16", blocks, scales)
    return offered
