from pydantic import Field

from mpkspec.ir.expr import Dot, Expr, Vector
from mpkspec.ir.ops.base import Builder, Op, Operand, Size


class Linear(Op):
    """A matrix [size, columns of `in`] times each row."""

    x: Operand = Field(alias="in", description="The value to multiply.")
    weight: str = Field(description="The matrix's name in the checkpoint, without `.weight`.")
    size: Size = Field(description="The columns of the result.")
    bias: bool = Field(False, description="Whether to add the tensor `<weight>.bias`.")

    def build(self, builder: Builder) -> Expr:
        matrix = builder.tensor(f"{self.weight}.weight", (self.size, self.x.size), "matrix")
        product = Dot(matrix, self.x)
        if not self.bias:
            return product
        return product + Vector(
            builder.tensor(f"{self.weight}.bias", (self.size,), "bias"), self.size
        )
