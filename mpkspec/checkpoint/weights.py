"""What a source of weights must offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from mpkspec.ir.values import Array, Tensor, View

CHUNK_ELEMENTS = 1 << 24  # read at once, which bounds the host memory that loading takes


class Weights(ABC):
    @abstractmethod
    def rows(self, tensor: Tensor, first: int, last: int) -> Array:
        """The entries [first, last) along a stored tensor's first axis, in its own float type."""

    def read(self, tensor: Tensor, first: int, last: int) -> Array:
        """As `rows`, but of any tensor that the device holds."""
        if isinstance(tensor, View):
            return self._read_view(tensor, tensor.rows[first:last])
        return self.rows(tensor, first, last) if tensor.data is None else tensor.data[first:last]

    def _read_view(self, view: View, wanted: Array) -> Array:
        source, parts = view.source, []
        for first, last in chunks(source):
            if view.transposed:
                parts.append(self.rows(source, first, last)[:, wanted])
            elif len(own := wanted[(first <= wanted) & (wanted < last)]):
                parts.append(self.rows(source, int(own[0]), int(own[-1]) + 1)[own - own[0]])
        whole = np.concatenate(parts)
        return np.ascontiguousarray(whole.T) if view.transposed else whole


def chunks(tensor: Tensor) -> Iterator[tuple[int, int]]:
    count = tensor.shape[0]
    step = CHUNK_ELEMENTS // (tensor.elements // count)
    return ((first, min(first + step, count)) for first in range(0, count, step))
