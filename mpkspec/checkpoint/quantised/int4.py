"""Reads INT4, eight codes to a word, as AWQ, GPTQ and compressed-tensors pack it."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NoReturn

import numpy as np

from mpkspec.checkpoint.quantised.coded_entry import CodedEntry, expect, nibbles_of
from mpkspec.checkpoint.tensor_files import FLOATS, WORDS, Entry
from mpkspec.errors import InputError
from mpkspec.ir.formats import INT4
from mpkspec.ir.formats.base import Coded
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.values import Array
from mpkspec.schema.config.quantizers import Scheme

_IN_ORDER = tuple(range(8))
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # of a word, that hold each of its eight rows
_SYMMETRIC_ZERO = 8


def _rows_in_words(words: Array, first: int, last: int, order: tuple[int, ...]) -> Array:
    """From words [rows / 8, columns] that start with the one which holds the row `first`."""
    planes = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    rows = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for row, nibble in enumerate(order):
        rows[:, row] = planes[..., nibble // 2] >> nibble % 2 * 4 & 15
    return rows.reshape(-1, words.shape[1])[first % 8 :][: last - first]


def _turned(entry: Entry, first: int, last: int) -> Array:
    """Some columns of a stored matrix, as rows."""
    return entry.block(0, entry.shape[0], slice(first, last)).T


@dataclass(frozen=True)
class _Int4(CodedEntry):
    words: Entry
    scales: Entry
    zeros: Entry | None
    stored_group: int

    @abstractmethod
    def unpacked(self, first: int, last: int) -> tuple[Array, Array, Array]:
        """The codes [rows, K], and the scales and the zero points [rows, groups]."""

    def item(self, index: int) -> NoReturn:
        raise InputError(f"`{self.source}` is one matrix, and not a stack of them")

    def stored_rows(self, first: int, last: int) -> Coded:
        codes, scales, zeros = self.unpacked(first, last)
        groups = np.arange(0, self.shape[1], self.format.group[1]) // self.stored_group
        both = np.stack([scales.astype(np.float32), zeros.astype(np.float32)], axis=2)
        return Coded(codes, both[:, groups])


@dataclass(frozen=True)
class _Awq(_Int4):
    """Words [K, N / 8], scales [groups, N] and zero points [groups, N / 8]."""

    def unpacked(self, first: int, last: int) -> tuple[Array, Array, Array]:
        assert self.zeros
        codes, zeros = (
            _rows_in_words(_turned(own, first // 8, ceil_div(last, 8)), first, last, _AWQ_NIBBLES)
            for own in (self.words, self.zeros)
        )
        return codes, _turned(self.scales, first, last), zeros


@dataclass(frozen=True)
class _Gptq(_Int4):
    """As AWQ, but with words [K / 8, N], and all nibbles in order."""

    has_spare_bias: ClassVar[bool] = True

    zeros_less_one: bool
    group_of_k: Entry | None

    def unpacked(self, first: int, last: int) -> tuple[Array, Array, Array]:
        assert self.zeros
        k = self.shape[1]
        if (
            self.group_of_k
            and (self.group_of_k.rows(0, k) != np.arange(k) // self.stored_group).any()
        ):
            raise InputError(
                f"`{self.group_of_k.source}` puts columns in groups out of their order; "
                "GPTQ's act-order is not supported"
            )
        words = _turned(self.zeros, first // 8, ceil_div(last, 8))
        if self.zeros_less_one:  # GPTQModel subtracts from whole words, so a zero borrows
            words = words + np.uint32(0x11111111)
        zeros = _rows_in_words(words, first, last, _IN_ORDER)
        return (
            nibbles_of(_turned(self.words, first, last)),
            _turned(self.scales, first, last),
            zeros,
        )


@dataclass(frozen=True)
class _Compressed(_Int4):
    """Words [N, K / 8], scales [N, groups] and any zero points [N / 8, groups]."""

    def unpacked(self, first: int, last: int) -> tuple[Array, Array, Array]:
        scales = self.scales.rows(first, last)
        zeros = np.full(scales.shape, _SYMMETRIC_ZERO)
        if self.zeros:
            words = self.zeros.rows(first // 8, ceil_div(last, 8))
            zeros = _rows_in_words(words, first, last, _IN_ORDER)
        return nibbles_of(self.words.rows(first, last)), scales, zeros


def _of_awq_or_gptq(module: str, rest: dict[str, Entry], scheme: Scheme) -> CodedEntry:
    """Removes the module's packed tensors from `rest`."""
    words = expect(rest, f"{module}qweight", [WORDS], (None, None))
    n = expect(dict(rest), f"{module}scales", FLOATS, (None, None)).shape[1]
    is_awq = words.shape[1] * 8 == n
    k = words.shape[0] * (1 if is_awq else 8)
    group = scheme.group or k
    scales = expect(
        rest, f"{module}scales", FLOATS, (ceil_div(k, group), n if is_awq else words.shape[1])
    )
    zeros = expect(rest, f"{module}qzeros", [WORDS], (ceil_div(k, group), ceil_div(n, 8)))
    common = words.source, (n, k), "F32", words, scales, zeros, group
    if is_awq:
        return _Awq(*common, format=_FORMATS[scheme.format])
    order = expect(rest, name, [WORDS], (k,)) if (name := f"{module}g_idx") in rest else None
    return _Gptq(*common, scheme.zeros_less_one, order, format=_FORMATS[scheme.format])


def _of_compressed_tensors(module: str, rest: dict[str, Entry], scheme: Scheme) -> CodedEntry:
    words = expect(rest, f"{module}weight_packed", [WORDS], (None, None))
    n, k = words.shape[0], words.shape[1] * 8
    groups = ceil_div(k, group := scheme.group or k)
    scales, zeros = expect(rest, f"{module}weight_scale", FLOATS, (n, groups)), None
    if (name := f"{module}weight_zero_point") in rest:
        zeros = expect(rest, name, [WORDS], (ceil_div(n, 8), groups))
    elif scheme.needs_zeros:
        raise InputError(f"the config has zero points, but `{name}` is missing")
    rest.pop(f"{module}weight_shape", None)
    common = words.source, (n, k), "F32", words, scales, zeros, group
    return _Compressed(*common, format=_FORMATS[scheme.format])


_FORMATS = {format.name: format for format in INT4.values()}
_READERS = {"qweight": _of_awq_or_gptq, "weight_packed": _of_compressed_tensors}


def with_int4(entries: Mapping[str, Entry], scheme: Scheme | None) -> dict[str, Entry]:
    """With a module's `weight` in place of its words, scales and zero points."""
    offered = dict(entries)
    if scheme is None or scheme.format not in _FORMATS:
        return offered
    for name in entries:
        module = name.removesuffix(last := name.rpartition(".")[2])
        if last in _READERS and f"{module}weight" not in entries:
            offered[f"{module}weight"] = _READERS[last](module, offered, scheme)
    return offered
