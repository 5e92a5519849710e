"""What the reader of a quantised checkpoint offers: a matrix as the codes of one of our formats."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeGuard

import numpy as np

from mpkspec.checkpoint.tensor_files import Entry
from mpkspec.errors import InputError
from mpkspec.ir.formats.base import Coded, CodedFormat
from mpkspec.ir.values import Array, Tensor


@dataclass(frozen=True, kw_only=True)
class CodedEntry(Entry):
    """[..., rows, columns]. It also reads as float32, for a spec that does not hold it so."""

    has_spare_bias: ClassVar[bool] = False  # its quantiser may save zeros for a module with none

    format: CodedFormat
    transposed: bool = False  # the format's groups run down its columns
    start: int = 0  # the stored row that is the first here

    @abstractmethod
    def stored_rows(self, first: int, last: int) -> Coded:
        """Counted from the stored matrix's first row. `first` is where a group starts."""

    def check(self, name: str, coded: Coded) -> None:
        """Raises an InputError for what the device would read wrongly."""
        self.format.staged_scales(name, coded.scales)

    def coded(self, first: int, last: int) -> Coded:
        return self.stored_rows(self.start + first, self.start + last)

    def part(self, start: int, shape: tuple[int, ...]) -> Self:
        return replace(self, shape=shape, start=self.start + start)

    def rows(self, first: int, last: int) -> Array:
        if len(self.shape) > 2:
            return np.stack([self.item(i).rows(0, self.shape[1]) for i in range(first, last)])
        early = (self.start + first) % self.format.group[self.transposed]
        coded = self.coded(first - early, last)
        if self.transposed:
            return self.format.decode(coded.transposed()).T[early:]
        return self.format.decode(coded)[early:]


def holds_codes_of(entry: Entry, tensor: Tensor) -> TypeGuard[CodedEntry]:
    """Whether a tensor can take an entry's codes as they are, with no second rounding."""
    if not isinstance(entry, CodedEntry):
        return False
    return entry.format == tensor.format and entry.transposed == tensor.groups_transposed


def nibbles_of(packed: Array) -> Array:
    """A byte for each half of a byte along the last axis, with the low half first."""
    pairs = np.ascontiguousarray(packed).view(np.uint8).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def expect(
    entries: dict[str, Entry], name: str, dtypes: Collection[str], shape: tuple[int | None, ...]
) -> Entry:
    """Takes out one of the tensors that make up a quantised matrix. None is any length but 0."""
    if (entry := entries.pop(name, None)) is None:
        raise InputError(f"`{name}` is missing, and the matrix cannot be read without it")
    sides = zip(entry.shape, shape, strict=False)
    fits = len(entry.shape) == len(shape) and all(
        own and wanted in (own, None) for own, wanted in sides
    )
    if not fits or entry.dtype not in dtypes:
        needed = ", ".join("any" if side is None else str(side) for side in shape)
        raise InputError(
            f"`{name}` is {entry.dtype} {list(entry.shape)}, but its quantised matrix "
            f"needs {' or '.join(dtypes)} [{needed}]"
        )
    return entry
