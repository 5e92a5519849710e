"""What the reader of a quantised checkpoint offers: a matrix as the codes of one of our formats."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self, TypeGuard

import numpy as np

from mpkspec.checkpoint.tensor_files import Entry
from mpkspec.ir.formats.base import Coded, CodedFormat
from mpkspec.ir.values import Array, Tensor


@dataclass(frozen=True, kw_only=True)
class CodedEntry(Entry):
    """[..., rows, columns]. It also reads as float32, for a spec that does not hold it so."""

    format: CodedFormat
    start: int = 0  # the stored row that is the first here

    @abstractmethod
    def stored_rows(self, first: int, last: int) -> Coded:
        """Counted from the stored matrix's first row. `first` is where a group starts."""

    def check(self, name: str, coded: Coded) -> None:
        """Raises an InputError for what the device would read wrongly."""
        self.format.checked_scales(name, coded.scales)

    def coded(self, first: int, last: int) -> Coded:
        return self.stored_rows(self.start + first, self.start + last)

    def part(self, start: int, shape: tuple[int, ...]) -> Self:
        return replace(self, shape=shape, start=self.start + start)

    def rows(self, first: int, last: int) -> Array:
        if len(self.shape) > 2:
            return np.stack([self.item(i).rows(0, self.shape[1]) for i in range(first, last)])
        early = (self.start + first) % self.format.group[0]
        return self.format.decode(self.coded(first - early, last))[early:]


def holds_codes_of(entry: Entry, tensor: Tensor) -> TypeGuard[CodedEntry]:
    """Whether a tensor can take an entry's codes as they are, with no second rounding."""
    is_same = isinstance(entry, CodedEntry) and entry.format == tensor.format
    return is_same and not tensor.groups_transposed
