"""The scales that a checkpoint has for an FP8 KV cache.

compressed-tensors keeps them in the attention module, as `k_scale` and `v_scale`. ModelOpt keeps
them in its `k_proj` and `v_proj`. Early FP8 checkpoints have one `kv_scale` for both.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from mpkspec.checkpoint.tensor_files import Entry
from mpkspec.errors import InputError
from mpkspec.ir.values import Array

_NAME = re.compile(r"(?P<module>.+?)(\.[kv]_proj)?\.(?P<of>k|v|kv)_scale")


class CacheScales:
    def __init__(self, entries: Iterable[tuple[str, Entry]]) -> None:
        """Takes a checkpoint's tensors, under the spec's names."""
        self._entries: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for name, entry in entries:
            if found := _NAME.fullmatch(name):
                for of in found["of"]:
                    self._entries[found["module"], of].append(entry)

    def _largest(self, module: str, of: str) -> float:
        """If there is a scale for each head, all heads use the largest, which clips none."""
        scale = 0.0
        for entry in self._entries[module, of]:
            numbers = entry.rows(0, entry.shape[0] if entry.shape else 1).astype(np.float32)
            if not (numbers.size and np.isfinite(numbers).all() and numbers.min() > 0):
                raise InputError(f"the KV cache's scale `{entry.source}` is not a positive number")
            scale = max(scale, float(numbers.max()))
        return scale or 1.0

    def of(self, module: str) -> Array:
        """The scale of the keys and that of the values. One that the checkpoint lacks is 1."""
        return np.array([self._largest(module, of) for of in "kv"], np.float32)
