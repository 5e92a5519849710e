"""How a norm between two ops of many rows runs inside them. See cuda/matmul/norm.cuh.

An RMS norm is something elementwise, times a factor that comes of the row's mean. The op before it
writes the first, and its own columns' part of the mean. The matmuls after it add up those parts,
and apply the factor to their results.
"""

from dataclasses import dataclass

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.cores.base import Access
from mpkspec.ir.expr import Expr, Named, Read, Vector
from mpkspec.ir.expr_cuda import TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.values import Array, Tensor, Value

NORM_HEADER = "matmul/norm.cuh"


@dataclass(frozen=True)
class NormFeed:
    """What an op writes for the norm that reads its output."""

    source: Value  # that output
    operand: Expr  # of the source
    term: Expr  # of the source, whose mean the norm takes
    unscaled: Value  # holds the operand
    mean_parts: Value  # [row, run]: they add up to the mean
    run: int  # columns to a part

    def expressions(self, root: Expr) -> tuple[Expr, Expr, Expr]:
        """The output, the operand and the term, where `root` gives the output."""
        own: dict[Expr, Expr] = {Read(self.source): Named(self.source, root)}
        roots = Read(self.source), self.operand, self.term
        output, operand, term = (expr.substitute(each, own) for each in roots)
        return output, operand, term

    @property
    def weight(self) -> Tensor | None:
        return next((n.tensor for n in expr.walk(self.operand) if isinstance(n, Vector)), None)

    @property
    def accesses(self) -> tuple[Access, Access]:
        return Access("write", self.unscaled), Access("write", self.mean_parts)

    def write(self, memory: Memory, operand: Array, term: Array) -> None:
        """Takes whole rows."""
        memory.write(self.unscaled, 0, operand)
        sums = np.add.reduceat(term, np.arange(0, self.source.size, self.run), axis=1)
        memory.write(self.mean_parts, 0, sums / self.source.size)


def print_writes(
    printer: TaskPrinter, output: Value, feed: NormFeed | None, texts: list[str]
) -> str:
    """The statements that store an op's output, and then what it feeds a norm, if anything."""
    write = f"span.write({printer.activation(output)}, {texts[0]});"
    if not feed:
        return write
    arguments = ", ".join([printer.activations(feed.unscaled, feed.mean_parts), *texts[1:]])
    return f"{write} feed_norm<{output.size}, {feed.run}>(span, {arguments});"
