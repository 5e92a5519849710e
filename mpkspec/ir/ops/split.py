from itertools import accumulate

from pydantic import Field

from mpkspec.ir.expr import Expr, Pick, Read
from mpkspec.ir.ops.base import Builder, Op, Operand, OpError, Size


class Split(Op):
    """Deals a value's columns out to several names, as in `- q, k, v: {op: split, ...}`."""

    x: Operand = Field(alias="in", description="The value to split.")
    sizes: list[Size] = Field(
        min_length=1,
        description="The columns that each name takes in its turn, until none are left.",
    )

    def build(self, builder: Builder) -> list[Expr]:
        assert isinstance(self.x, Read)  # an operand is always a value of its own
        period = sum(self.sizes)
        if self.x.size % period:
            message = f"the sizes add up to {period}, which does not divide {self.x.size} columns"
            raise OpError(("sizes", "in"), message, "the pattern must end where the value does")
        starts = accumulate(self.sizes, initial=0)
        return [
            Pick(self.x.value, start, size, period)
            for start, size in zip(starts, self.sizes, strict=False)
        ]
