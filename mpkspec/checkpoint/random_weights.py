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


@dataclass(frozen=True)
class RandomWeights(Weights):
    """Uniform. A matrix keeps its input's variance, and norm weights are spread around one."""

    seed: int

    def key(self, tensor: Tensor) -> int:
        return zlib.crc32(f"{self.seed} {tensor.name}".encode(errors="replace"))

    @staticmethod
    def step(tensor: Tensor) -> np.float32:
        """What a signed 24-bit number is multiplied by."""
        spread = _VECTOR_SPREAD.get(tensor.role) or math.sqrt(3 / tensor.shape[-1])
        return np.float32(spread / (1 << 23))

    def largest(self, tensor: Tensor) -> float:
        return float(self.step(tensor)) * (1 << 23) * (1 + 2**-8)  # rounding may go up

    def rows(self, tensor: Tensor, first: int, last: int) -> Array:
        rows = scramble(np.arange(first, last, dtype=np.uint32) + np.uint32(self.key(tensor)))
        columns = np.arange(tensor.elements // tensor.shape[0], dtype=np.uint32)
        numbers = (scramble(rows[:, None] ^ columns).view(np.int32) >> 8).astype(np.float32)
        numbers *= self.step(tensor)
        if tensor.role == "scale":
            numbers += 1
        return numbers.astype(ml_dtypes.bfloat16).reshape(-1, *tensor.shape[1:])
