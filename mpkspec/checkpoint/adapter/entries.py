"""What a LoRA adds to a weight, and the sum. Both are worked out a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mpkspec.checkpoint.tensor_files import Entry
from mpkspec.errors import InputError
from mpkspec.ir.values import Array


def read_factor(entry: Entry) -> Array:
    factor = entry.rows(0, entry.shape[0]).astype(np.float32)
    if not np.isfinite(factor).all():
        raise InputError(f"the adapter's `{entry.source}` holds a NaN or an infinity")
    return factor


@dataclass(frozen=True)
class LowRank(Entry):
    """`scale * B @ A`, laid out as the weight is stored: one matrix, or a stack for experts."""

    a: Entry  # [experts * rank, in], expert by expert
    b: Entry  # [out, rank * experts], with the experts interleaved
    scale: float
    is_transposed: bool  # the weight is stored as [in, out]
    read: Callable[[Entry], Array]
    experts: int = 1
    expert: int = 0

    def item(self, index: int) -> "LowRank":
        return replace(self, shape=self.shape[1:], expert=index)

    def rows(self, first: int, last: int) -> Array:
        if len(self.shape) > 2:
            return np.stack([self.item(i).rows(0, self.shape[1]) for i in range(first, last)])
        a = self.read(self.a).reshape(self.experts, -1, self.a.shape[1])[self.expert]
        b = self.read(self.b)[:, self.expert :: self.experts]
        left, right = (a.T, b.T) if self.is_transposed else (b, a)
        # In one layout, so that a tied head and embedding with one LoRA get the same bits.
        product = np.ascontiguousarray(left[first:last]) @ np.ascontiguousarray(right)
        product *= np.float32(self.scale)
        return np.asarray(product)


@dataclass(frozen=True)
class ScaledBias(Entry):
    bias: Entry
    scale: float

    def item(self, index: int) -> "ScaledBias":
        return replace(self, shape=self.shape[1:], bias=self.bias.item(index))

    def rows(self, first: int, last: int) -> Array:
        return np.asarray(read_factor(self.bias)[first:last] * np.float32(self.scale))


@dataclass(frozen=True)
class Adapted(Entry):
    """The sum is in float32, so that it is rounded only once, to what the device holds."""

    base: Entry  # the checkpoint's, or one that the adapter saved in its place
    update: Entry | None

    def item(self, index: int) -> "Adapted":
        update = self.update and self.update.item(index)
        return replace(self, shape=self.shape[1:], base=self.base.item(index), update=update)

    def rows(self, first: int, last: int) -> Array:
        rows = self.base.rows(first, last)
        if self.update is None:
            return rows
        return np.asarray(self.update.rows(first, last) + rows.astype(np.float32))
