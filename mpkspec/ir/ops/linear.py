from typing import Annotated

from pydantic import BeforeValidator, Field

from mpkspec.ir.expr import Dot, Expr
from mpkspec.ir.ops.base import Builder, Op, Operand, OpError, Size
from mpkspec.schema.validation import not_a_flag


class Linear(Op):
    """A matrix [size, columns of `in`] times each row."""

    x: Operand = Field(alias="in", description="The value to multiply.")
    weight: str = Field(description="The matrix's name in the checkpoint, without `.weight`.")
    size: Size = Field(description="The columns of the result.")
    bias: bool = Field(False, description="Whether to add `<weight>.bias`. Only part 0 adds it.")
    transposed: bool = Field(False, description="The stored matrix is [columns of `in`, size].")
    parts: Size = Field(
        1,
        description="The matrix takes so many inputs of this size end to end, and `in` is one.",
    )
    part: Annotated[int, BeforeValidator(not_a_flag)] = Field(
        0, ge=0, description="Which of those, from 0. The results of all add up to the product."
    )

    def _of_part(self, builder: Builder) -> Expr:
        if self.part >= self.parts or self.transposed:
            message = "`part` must be below `parts`, and goes with no `transposed`"
            raise OpError(("part", "parts"), message, "count the parts from 0")
        shape = self.size, self.parts * self.x.size
        matrix = builder.tensor(f"{self.weight}.weight", shape, "matrix")
        return Dot(matrix.columns(self.part * self.x.size, self.x.size), self.x, None)

    def build(self, builder: Builder) -> Expr:
        if self.part or self.parts > 1:
            product = self._of_part(builder)
        else:
            product = builder.product(f"{self.weight}.weight", self.x, self.size, self.transposed)
        if not self.bias or self.part:
            return product
        return product + builder.vector(f"{self.weight}.bias", self.size, "bias", self.size)
