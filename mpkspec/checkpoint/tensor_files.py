"""The tensors in a safetensors file, each readable a few rows at a time."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mpkspec.checkpoint.repository import refuse_lfs_pointer
from mpkspec.errors import InputError
from mpkspec.files import holds
from mpkspec.ir.values import Array

FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
E4M3, E8M0 = "F8_E4M3", "F8_E8M0"
_BYTES = dict.fromkeys(("U8", E4M3, E8M0), np.uint8)
WORDS = "I32"  # of packed codes, read without a sign
_READABLE = {name: np.dtype(kind) for name, kind in (FLOATS | _BYTES | {WORDS: np.uint32}).items()}


@dataclass(frozen=True)
class Entry(ABC):
    """A tensor that a checkpoint offers."""

    source: str  # the name in the file of what it is read from
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    @abstractmethod
    def rows(self, first: int, last: int) -> Array: ...

    def block(self, first: int, last: int, columns: slice) -> Array:
        """A run of the columns of some rows."""
        return self.rows(first, last)[:, columns]

    @abstractmethod
    def item(self, index: int) -> "Entry":
        """One entry along the first axis, without that axis. Nothing is read."""


@dataclass(frozen=True)
class FileEntry(Entry):
    path: Path
    offset_bytes: int

    def _row_offset(self, row: int) -> int:
        item_bytes = _READABLE[self.dtype].itemsize
        return self.offset_bytes + row * math.prod(self.shape[1:]) * item_bytes

    def rows(self, first: int, last: int) -> Array:
        # safetensors' own reader would parse the header anew, or keep every page that it has read.
        rows = np.empty((last - first, *self.shape[1:]), _READABLE[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self._row_offset(first))
                count = file.readinto(rows.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if count != rows.nbytes:
            raise _unreadable(self.path, f"it ends inside `{self.source}`")
        return rows

    def block(self, first: int, last: int, columns: slice) -> Array:
        """Through a mapping, so that a rank copies only its own columns."""
        if columns.stop - columns.start == self.shape[1]:
            return self.rows(first, last)
        dtype, shape = _READABLE[self.dtype], (last - first, self.shape[1])
        try:
            mapped = np.memmap(self.path, dtype, "r", self._row_offset(first), shape)
            return np.array(mapped[:, columns])
        except (OSError, ValueError):  # a file that is cut short, or on a disk that cannot map it
            return super().block(first, last, columns)

    def item(self, index: int) -> "FileEntry":
        # The type of an entry that cannot be read is refused later, under the name that a step has.
        offset_bytes = self._row_offset(index) if self.dtype in _READABLE else self.offset_bytes
        return replace(self, shape=self.shape[1:], offset_bytes=offset_bytes)


def _unreadable(path: Path, cause: object) -> InputError:
    return InputError(f"cannot read {path}, which may be cut short or damaged: {cause}")


def entries_of(path: Path) -> list[Entry]:
    if not holds(path.is_file):  # opening a named pipe would wait for ever
        raise InputError(f"{path} is not a file, or is a link to one that has gone")
    refuse_lfs_pointer(path)
    try:
        # Opening checks the header: that each tensor's bytes fit its shape and lie in the file.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except (SafetensorError, OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    header.pop("__metadata__", None)
    start = 8 + header_bytes
    return [
        FileEntry(name, tuple(info["shape"]), info["dtype"], path, start + info["data_offsets"][0])
        for name, info in sorted(header.items())
    ]
