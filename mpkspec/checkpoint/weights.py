"""What a source of weights must offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from mpkspec.ir.values import Array, Tensor

CHUNK_ELEMENTS = 1 << 24  # read at once, which bounds the host memory that loading takes


class Weights(ABC):
    @abstractmethod
    def rows(self, tensor: Tensor, first: int, last: int) -> Array:
        """The entries [first, last) along the first axis, in their stored float type."""

    def read(self, tensor: Tensor, first: int, last: int) -> Array:
        return self.rows(tensor, first, last) if tensor.data is None else tensor.data[first:last]


def chunks(tensor: Tensor) -> Iterator[tuple[int, int]]:
    count = tensor.shape[0]
    step = CHUNK_ELEMENTS // (tensor.elements // count)
    return ((first, min(first + step, count)) for first in range(0, count, step))
