"""Emitted CUDA, with the way back from its lines to the spec's."""

from dataclasses import dataclass

from mpkspec.ir.values import Origin


@dataclass(frozen=True)
class Listing:
    """Lines count from 1."""

    text: str
    op_lines: tuple[tuple[int, int], ...]  # for each op, the first and last line of its task kind
    origins: dict[int, Origin]  # of each line that computes a step of the spec
