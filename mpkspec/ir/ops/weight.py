from typing import ClassVar

from pydantic import Field

from mpkspec.ir.expr import Expr
from mpkspec.ir.ops.base import Builder, Op, Size


class Weight(Op):
    """A stored vector, as a value that is the same at every position."""

    names: ClassVar[tuple[str, ...]] = ("name",)

    name: str = Field(description="The vector's name in the checkpoint. Nothing is added to it.")
    size: Size = Field(description="Its length.")

    def build(self, builder: Builder) -> Expr:
        return builder.vector(self.name, self.size, "scale", self.size)
