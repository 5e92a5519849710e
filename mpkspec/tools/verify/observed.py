"""What is kept of a forward pass of transformers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpkspec.ir.selection import Selection
from mpkspec.ir.values import Array
from mpkspec.tools.verify.sketch import Pool, Sketch

Readings = tuple[Sketch, ...]  # of one tensor: one for each axis that may be that of the tokens
Fingerprint = tuple[tuple[int, ...], bytes]


def fingerprint(shape: Sequence[int], start: Array) -> Fingerprint:
    """Knows a weight under any name. `start` holds its first rows, or one row's first numbers."""
    return tuple(shape), start.reshape(-1)[: min(16, shape[-1])].astype(np.float32).tobytes()


class Wanted(NamedTuple):
    """What is kept of the tensors that have a row for each token."""

    widths: Collection[int] = ()  # those with so many columns, whole
    parts: Collection[Selection] = ()  # and these columns of those that are as wide as the `total`


@dataclass(frozen=True)
class Call:
    """Of a module that has a weight, or of the attention function."""

    name: str
    inputs: tuple[Readings, ...]
    output: Readings
    weight: Fingerprint | None = None
    settings: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Observed:
    logits: Array = field(default_factory=lambda: np.empty((0, 0)))
    tensors: Pool = field(default_factory=Pool)  # every result with a row for each token
    modules: list[Call] = field(default_factory=list)
    attentions: list[Call] = field(default_factory=list)
    # One for each of the spec's routes that transformers took too: the rows computed after it.
    routed: list[Pool] = field(default_factory=list)
