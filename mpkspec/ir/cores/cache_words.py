"""Keys and values as the rows of words that a cache holds, for NumPy.

A word of bfloat16 stays a float32 here. One of FP8 is the whole number that its two codes make.
"""

import numpy as np

from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.formats.base import MOST_E4M3, e4m3_numbers, ml_dtype
from mpkspec.ir.state import KvCache
from mpkspec.ir.values import Array


def in_key_words(cache: KvCache, first: Array, second: Array | None = None) -> Array:
    """The parts of keys or of queries, each padded with zeros."""
    words = np.zeros((*first.shape[:-1], cache.key_words), np.float32)
    words[..., : cache.head_dim] = first
    if second is not None:
        words[..., cache.padded_dims :][..., : cache.second_dim] = second
    return words


def _codes(numbers: Array, scale: float) -> Array:
    """What is too large becomes the largest number."""
    scaled = (numbers / scale).clip(-MOST_E4M3, MOST_E4M3)
    return scaled.astype(ml_dtype("float8_e4m3fn")).view(np.uint8).astype(np.float32)


def to_words(memory: Memory, cache: KvCache, keys: Array, values: Array) -> Array:
    """Takes `keys` as in_key_words gives them."""
    words = np.zeros((*keys.shape[:-1], cache.token_words), np.float32)
    if cache.scales:
        key_scale, value_scale = memory.weight(cache.scales)
        words[..., : cache.key_words] = 256 * _codes(keys, key_scale)
        words[..., : cache.value_dim] += _codes(values, value_scale)
    else:
        words[..., : cache.key_words] = keys
        words[..., cache.first_value :][..., : cache.value_dim] = values
    return words


def from_words(memory: Memory, cache: KvCache, words: Array) -> tuple[Array, Array]:
    keys = values = words
    if cache.scales:
        codes = np.divmod(np.nan_to_num(words, nan=0xFFFF).astype(np.uint16), 256)  # of two NaNs
        of_code, scales = e4m3_numbers(), memory.weight(cache.scales)
        keys, values = (of_code[own] * scale for own, scale in zip(codes, scales, strict=True))
    return keys[..., : cache.key_words], values[..., cache.first_value :][..., : cache.value_dim]
