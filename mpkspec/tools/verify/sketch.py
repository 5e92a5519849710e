"""Short stand-ins for wide values, so that all of a forward pass can be kept and searched."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from mpkspec.ir.values import Array

_COLUMNS = 32
_SHORTLIST = 8
_ROWS_SOUGHT = 64
_TINY = 1e-60


@cache
def _projection(width: int) -> Array:
    return np.random.default_rng(width).standard_normal((width, _COLUMNS), np.float32)


@dataclass(frozen=True, eq=False)
class Sketch:
    """A random projection of each row, which keeps the ratios of distances to within about 10%."""

    width: int
    rows: Array

    @staticmethod
    def of(data: Array) -> "Sketch":
        width = data.shape[1]
        with np.errstate(all="ignore"):
            return Sketch(width, data.copy() if width <= _COLUMNS else data @ _projection(width))


def _squared_errors(ours: Array, theirs: Array) -> Array:
    """Relative, and row by row, so that one position's huge values cannot hide the others."""
    with np.errstate(all="ignore"):
        apart, size = (np.square(x, dtype=np.float64).sum(-1) for x in (ours - theirs, theirs))
        return np.asarray(np.nan_to_num(apart / (size + _TINY), nan=np.inf, posinf=np.inf))


def error(ours: Sketch, options: Iterable[Sketch]) -> float:
    """From the nearest of `options` that is as wide; infinite if there is none."""
    alike = (theirs.rows for theirs in options if theirs.width == ours.width)
    squares = (_squared_errors(ours.rows, rows).mean() for rows in alike)
    return math.sqrt(min(squares, default=math.inf))


class Pool:
    """Sketches that are searched by their content."""

    def __init__(self) -> None:
        self._by_width: dict[int, dict[int, Sketch]] = defaultdict(dict)

    def add(self, sketch: Sketch) -> None:
        self._by_width[sketch.width].setdefault(hash(sketch.rows.tobytes()), sketch)

    def nearest(self, ours: Sketch) -> Sketch | None:
        if not (alike := list(self._by_width[ours.width].values())):
            return None
        by_last_row = _squared_errors(ours.rows[-1], np.stack([s.rows[-1] for s in alike]))
        shortlist: list[Sketch] = [alike[i] for i in np.argsort(by_last_row)[:_SHORTLIST]]
        return min(shortlist, key=lambda theirs: error(ours, [theirs]))

    def error(self, ours: Sketch) -> float:
        return error(ours, [theirs]) if (theirs := self.nearest(ours)) else math.inf

    def error_of_rows(self, ours: Sketch) -> float:
        """Each of the last rows may lie anywhere, as when tokens are grouped by their expert."""
        if not (alike := [s.rows for s in self._by_width[ours.width].values()]):
            return math.inf
        rows = np.concatenate(alike)
        squares = [_squared_errors(row, rows).min() for row in ours.rows[-_ROWS_SOUGHT:]]
        return math.sqrt(np.mean(squares))
