"""The things that a model computes with. Each is equal only to itself."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from mpkspec.schema.source import Span

Array = NDArray[Any]
Role = Literal["matrix", "embedding", "scale", "bias", "constant"]


@dataclass(frozen=True)
class Origin:
    """The step of a spec that something comes from."""

    span: Span
    callers: tuple[Span, ...]  # each `use` on the way there, outermost first
    layer: int | None

    def __str__(self) -> str:
        return f"{self.span.source.name}:{self.span.line}"


@dataclass(frozen=True, eq=False)
class Value:
    """What one step computes: `size` numbers for each row. A row is one position of a sequence."""

    name: str
    size: int
    op: str
    origin: Origin


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight under its checkpoint name, or a constant that the compiler worked out."""

    name: str
    shape: tuple[int, ...]
    role: Role
    origin: Origin
    data: Array | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Cache:
    """The keys and values that one attention op keeps from step to step."""

    name: str
    heads: int
    head_dim: int

    @property
    def size(self) -> int:
        return self.heads * self.head_dim
