from pydantic import Field

from mpkspec.ir.expr import Expr, Lookup
from mpkspec.ir.ops.base import Builder, Op, Size, Tokens


class Embed(Op):
    """The row of a table that each token names."""

    tokens: Tokens = Field(alias="in", description="Always `tokens`.")
    weight: str = Field(description="The table's name in the checkpoint, without `.weight`.")
    rows: Size = Field(description="The size of the vocabulary.")
    size: Size = Field(description="The columns of the result.")

    def build(self, builder: Builder) -> Expr:
        return Lookup(builder.tensor(f"{self.weight}.weight", (self.rows, self.size), "embedding"))
