from pydantic import Field

from mpkspec.ir.expr import Expr
from mpkspec.ir.ops.base import Builder, Op, Operand, Size


class Linear(Op):
    """A matrix [size, columns of `in`] times each row."""

    x: Operand = Field(alias="in", description="The value to multiply.")
    weight: str = Field(description="The matrix's name in the checkpoint, without `.weight`.")
    size: Size = Field(description="The columns of the result.")
    bias: bool = Field(False, description="Whether to add the tensor `<weight>.bias`.")
    transposed: bool = Field(False, description="The stored matrix is [columns of `in`, size].")

    def build(self, builder: Builder) -> Expr:
        product = builder.product(f"{self.weight}.weight", self.x, self.size, self.transposed)
        if not self.bias:
            return product
        return product + builder.vector(f"{self.weight}.bias", self.size, "bias", self.size)
