from typing import Annotated, Any

from pydantic import Field, PlainValidator

from mpkspec.ir.expr import Expr, Lookup
from mpkspec.ir.ops.base import Builder, Indices, Op, Size
from mpkspec.schema.validation import describe


def _indices(given: Any) -> Indices:
    if not isinstance(given, Indices):
        raise ValueError(f"expected `tokens` or `positions`, not {describe(given)}")
    return given


class Embed(Op):
    """The row of a table that each token names, or that its position does."""

    indices: Annotated[Indices, PlainValidator(_indices)] = Field(
        alias="in", description="`tokens`, or `positions` for learned positions."
    )
    weight: str = Field(description="The table's name in the checkpoint, without `.weight`.")
    rows: Size = Field(description="The size of the vocabulary, or the number of positions.")
    size: Size = Field(description="The columns of the result.")

    def build(self, builder: Builder) -> Expr:
        table = builder.tensor(f"{self.weight}.weight", (self.rows, self.size), "embedding")
        return Lookup(table, self.indices.are_positions)
