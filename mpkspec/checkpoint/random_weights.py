"""Seeded weights. Each is a hash of its place, so a GPU can make the same bits itself."""

import math
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.weights import Weights
from mpkspec.ir.sampling import scramble
from mpkspec.ir.values import Array, Tensor

_VECTOR_SPREAD = {"scale": 0.5, "bias": 0.2}
# By a hash's low byte. Each size is a quarter as likely as the one below, and the mean square is 1.
_TAILS = np.prod([1 + (np.arange(256) % 4**n == 0) for n in range(1, 5)], 0, np.float32) / 2


@dataclass(frozen=True)
class RandomWeights(Weights):
    """Uniform. A matrix keeps its input's variance, and norm weights are spread around one."""

    seed: int
    has_tails: bool = False  # as heavy as those of trained matrices

    def key(self, tensor: Tensor) -> int:
        return zlib.crc32(f"{self.seed} {tensor.name}".encode(errors="replace"))

    @staticmethod
    def step(tensor: Tensor) -> np.float32:
        """What a signed 24-bit number is multiplied by."""
        spread = _VECTOR_SPREAD.get(tensor.role) or math.sqrt(3 / tensor.shape[-1])
        return np.float32(spread / (1 << 23))

    def kernel_settings(self, tensor: Tensor) -> tuple[np.generic, ...]:
        """The last arguments of `random_rows`."""
        return np.uint32(self.key(tensor)), self.step(tensor), np.uint32(self.has_tails)

    def largest(self, tensor: Tensor) -> float:
        tail = float(_TAILS.max()) if self.has_tails else 1
        return float(self.step(tensor)) * (1 << 23) * (1 + 2**-8) * tail  # it may round up

    def rows(self, tensor: Tensor, first: int, last: int) -> Array:
        rows = scramble(np.arange(first, last, dtype=np.uint32) + np.uint32(self.key(tensor)))
        columns = np.arange(tensor.elements // tensor.shape[0], dtype=np.uint32)
        bits = scramble(rows[:, None] ^ columns)
        numbers = (bits.view(np.int32) >> 8).astype(np.float32)
        numbers *= self.step(tensor)
        if self.has_tails and len(tensor.shape) > 1:
            numbers *= _TAILS[bits & 0xFF]
        if tensor.role == "scale":
            numbers += 1
        return numbers.astype(ml_dtypes.bfloat16).reshape(-1, *tensor.shape[1:])
