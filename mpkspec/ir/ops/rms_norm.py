from pydantic import Field

from mpkspec.ir.expr import Expr, Mean, Unary, Vector
from mpkspec.ir.ops.base import Builder, Number, Op, Operand, OpError, Size, count_groups
from mpkspec.schema import limits


class RmsNorm(Op):
    """x / sqrt(mean(x ** 2) + eps) * weight."""

    x: Operand = Field(alias="in", description="The value to normalise.")
    weight: str | None = Field(
        description="The scale's name in the checkpoint, without `.weight`; `null` for none."
    )
    eps: Number = Field(description="Added to the mean square.")
    group: Size | None = Field(
        None, description="Normalises each run of this many columns alone, with a shared weight."
    )

    def build(self, builder: Builder) -> Expr:
        x, group = self.x, self.group or self.x.size
        count_groups(x, "in", group, "group")
        if self.eps < 0:
            raise OpError(("eps",), f"`eps` is {self.eps}, which is negative", "try 1e-6")
        if group > limits.NORM_COLUMNS:
            message = f"a norm spans at most {limits.NORM_COLUMNS:,} columns, not {group:,}"
            raise OpError(("group", "in"), message, "use a smaller size, or set `group`")
        normalised = x * Unary("rsqrt", Mean(x * x, group) + self.eps)
        if self.weight is None:
            return normalised
        return normalised * Vector(
            builder.tensor(f"{self.weight}.weight", (group,), "scale"), x.size
        )
