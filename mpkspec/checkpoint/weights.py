"""What a source of weights must offer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from mpkspec.ir.formats.base import Coded, CodedFormat, refuse_non_finite
from mpkspec.ir.layout import ceil_div, round_up
from mpkspec.ir.values import Array, PerHead, Tensor, View

CHUNK_ELEMENTS = 1 << 24  # read at once, which bounds the host memory that loading takes


class Weights(ABC):
    untied: tuple[str, ...] = ()  # tensors that the spec ties, but that have values of their own
    unquantised: tuple[str, ...] = ()  # matrices to hold as stored, though the spec quantises them

    @abstractmethod
    def rows(self, tensor: Tensor, first: int, last: int) -> Array:
        """The entries [first, last) along a stored tensor's first axis, in its own float type."""

    def stored_codes(self, tensor: Tensor, first: int, last: int) -> Coded | None:
        """None unless the tensor is stored in its own format. `first` starts a group."""
        return None

    def cache_scales(self, module: str) -> Array:
        """What the FP8 keys and values of an attention module are multiplied by."""
        return np.ones(2, np.float32)

    @cached_property
    def _largest(self) -> dict[str, float]:
        return {}

    def largest(self, tensor: Tensor) -> float:
        """An upper bound on the absolute values of a stored tensor."""
        if tensor.name not in self._largest:
            sizes = np.array([_largest_of(self.rows(tensor, *own)) for own in chunks(tensor)])
            refuse_non_finite(tensor.name, sizes)
            self._largest[tensor.name] = float(sizes.max())
        return self._largest[tensor.name]

    def encoder(self, tensor: Tensor) -> CodedFormat:
        """A quantised tensor's format, fitted to its numbers."""
        assert isinstance(tensor.format, CodedFormat)
        return tensor.format.fitted(partial(self.largest, tensor))

    def coded(self, tensor: Tensor, first: int, last: int) -> Coded:
        """Whole groups of a quantised tensor, in the stored rows and columns."""
        if stored := self.stored_codes(tensor, first, last):
            return stored
        rows, format = self.rows(tensor, first, last), self.encoder(tensor)
        if tensor.groups_transposed:
            return format.encode(tensor.name, rows.T).transposed()
        return format.encode(tensor.name, rows)

    def _read_quantised(self, tensor: Tensor, format: CodedFormat, first: int, last: int) -> Array:
        early, end = first % tensor.group[0], min(round_up(last, tensor.group[0]), tensor.shape[0])
        coded = self.coded(tensor, first - early, end)
        if tensor.groups_transposed:
            return format.decode(coded.transposed()).T[early:][: last - first]
        return format.decode(coded)[early:][: last - first]

    def read(self, tensor: Tensor, first: int, last: int) -> Array:
        """As `rows`, but of any tensor that the device holds, and after any quantising."""
        if isinstance(tensor, View):
            return self._read_view(tensor, tensor.rows[first:last])
        if isinstance(tensor, PerHead):
            return self._read_heads(tensor, first, last)
        if tensor.role == "cache_scales":
            return self.cache_scales(tensor.name.rpartition(".")[0])
        if isinstance(tensor.format, CodedFormat):
            return self._read_quantised(tensor, tensor.format, first, last)
        return self.rows(tensor, first, last) if tensor.data is None else tensor.data[first:last]

    def block(self, tensor: Tensor, first: int, last: int, columns: slice) -> Array:
        """As `read`, of a run of a stored matrix's columns."""
        return self.read(tensor, first, last)[:, columns]

    def _read_heads(self, tensor: PerHead, first: int, last: int) -> Array:
        (size, k), rows = tensor.head_shape, np.zeros((last - first, tensor.shape[1]), np.float32)
        for head in range(first // size, ceil_div(last, size)):
            start, end = max(first, head * size), min(last, (head + 1) * size)
            own = self.read(tensor.head(head), start - head * size, end - head * size)
            rows[start - first : end - first, head * k % tensor.shape[1] :][:, :k] = own
        return rows

    def _read_view(self, view: View, wanted: Array) -> Array:
        source, parts = view.source, []
        if len(view.shape) == 1:
            return np.asarray(self.read(source, 0, source.shape[0]).ravel()[wanted])
        depth = view.first_column + np.arange(view.shape[1])
        rows, columns = (depth, wanted) if view.transposed else (wanted, depth)
        run = slice(int(columns[0]), int(columns[-1]) + 1)
        for first, last in chunks(source):
            if len(own := rows[(first <= rows) & (rows < last)]):
                block = self.block(source, int(own[0]), int(own[-1]) + 1, run)
                parts.append(block[_within_run(own)][:, _within_run(columns)])
        whole = np.concatenate(parts)
        return np.ascontiguousarray(whole.T) if view.transposed else whole


def source_of(tensor: Tensor, weights: Weights, of_drafter: Weights | None) -> Weights:
    return of_drafter if of_drafter and tensor.origin.part else weights


def _largest_of(numbers: Array) -> float:
    """Magnitudes order as their bits do, with NaN on top, and integers are far faster."""
    doubled = numbers.view(f"u{numbers.itemsize}") << 1
    return float((doubled.max(keepdims=True) >> 1).view(numbers.dtype).item())


def _within_run(indices: Array) -> slice | Array:
    """The indices relative to the first, or a slice if they have no gap, which copies faster."""
    return slice(None) if (np.diff(indices) == 1).all() else indices - indices[0]


def chunks(tensor: Tensor, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Runs of rows, each of which starts at a `multiple`."""
    count = tensor.shape[0]
    step = max(1, CHUNK_ELEMENTS // math.prod(tensor.shape[1:]) // multiple) * multiple
    return ((first, min(first + step, count)) for first in range(0, count, step))
