"""Weights in safetensors files, matched against what a spec asks for."""

import fnmatch
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from mpkspec.checkpoint.repository import refuse_lfs_pointer
from mpkspec.checkpoint.weights import Weights
from mpkspec.errors import InputError, suggest
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Array, Tensor
from mpkspec.schema.document import WeightRules

_FLOATS = ("BF16", "F16", "F32", "F64")
_PROBLEMS_SHOWN = 8
_TIED_ROWS_COMPARED = 16

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class _Entry:
    path: Path
    name: str  # in the file
    shape: tuple[int, ...]
    dtype: str


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"cannot read {path}, which may be cut short or damaged: {error}"
        ) from None


def _read(entry: _Entry, first: int, last: int) -> Array:
    # The file is mapped anew each time, so that pages once read do not stay in this process.
    with _opened(entry.path) as file:
        return np.asarray(file.get_slice(entry.name)[first:last])


def _start_alike(one: _Entry, other: _Entry) -> bool:
    if one.shape != other.shape or one.dtype not in _FLOATS:
        return False
    rows = min(_TIED_ROWS_COMPARED, one.shape[0])
    starts = (_read(entry, 0, rows).astype(np.float32) for entry in (one, other))
    return np.array_equal(next(starts), next(starts), equal_nan=True)


def _renamed(name: str, rules: WeightRules) -> str:
    for old, new in rules.rename.items():
        if not old or name == old or name.startswith(f"{old}."):
            return ".".join(part for part in (new, name[len(old) :].removeprefix(".")) if part)
    return name


def _problems(entries: dict[str, _Entry], graph: Graph, rules: WeightRules) -> list[str]:
    unused = [
        name
        for name in entries
        if name not in graph.tensors
        and name not in graph.ties
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in rules.ignore)
    ]
    found: list[str] = []
    for name, tensor in graph.tensors.items():
        entry = entries.get(name)
        if entry is None:
            near = unused and len(found) < _PROBLEMS_SHOWN
            hint = f"; {suggest(name, unused, 'unused tensors')}" if near else ""
            found.append(f"`{name}` ({tensor.origin}) is missing{hint}")
        elif entry.dtype not in _FLOATS:
            found.append(f"`{name}` is {entry.dtype}, not bfloat16, float16 or float32")
        elif entry.shape != tensor.shape:
            found.append(
                f"`{name}` is {list(entry.shape)}, but {tensor.origin} needs {list(tensor.shape)}"
            )
    return found + [
        f"no step uses `{name}`; if so, list it under `weights: ignore`" for name in unused
    ]


class StoredWeights(Weights):
    def __init__(self, paths: Sequence[Path], graph: Graph, rules: WeightRules) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            refuse_lfs_pointer(path)
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118  (it is not a mapping)
                    view = file.get_slice(name)
                    entry = _Entry(path, name, tuple(view.get_shape()), view.get_dtype())
                    if self._entries.setdefault(_renamed(name, rules), entry) is not entry:
                        raise InputError(f"{path.parent} holds the tensor `{name}` twice")
        for tied, target in graph.ties.items():  # a tied pair may be saved under either name
            if tied in self._entries:
                self._entries.setdefault(target, self._entries[tied])
        if problems := _problems(self._entries, graph, rules):
            if (more := len(problems) - _PROBLEMS_SHOWN) > 0:
                problems[_PROBLEMS_SHOWN:] = [f"and {more} more"]
            raise InputError("\n  ".join([f"{paths[0].parent} does not fit the spec:", *problems]))
        for tied, target in graph.ties.items():
            ignored = self._entries.get(tied) if target in graph.tensors else None
            if ignored and not _start_alike(ignored, self._entries[target]):
                log.warning(
                    "the spec ties `%s` to `%s`, so the stored one, which differs, is ignored",
                    tied,
                    target,
                )

    def rows(self, tensor: Tensor, first: int, last: int) -> Array:
        return _read(self._entries[tensor.name], first, last)
