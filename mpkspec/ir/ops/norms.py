from pydantic import Field

from mpkspec.ir.expr import Expr, Mean, Unary
from mpkspec.ir.ops.base import Builder, Number, Op, Operand, OpError, Size, count_groups
from mpkspec.ir.values import Role
from mpkspec.schema import limits


class RmsNorm(Op):
    """x / sqrt(mean(x ** 2) + eps) * (offset + weight)."""

    x: Operand = Field(alias="in", description="The value to normalise.")
    weight: str | None = Field(
        description="The scale's name in the checkpoint, without `.weight`; `null` for none."
    )
    eps: Number = Field(description="Added to the mean square.")
    group: Size | None = Field(
        None, description="Normalises each run of this many columns alone, with a shared weight."
    )
    offset: Number = Field(0, description="Added to the weight: 1 gives a (1 + w) norm.")

    def checked_group(self) -> int:
        group = self.group or self.x.size
        count_groups(self.x, "in", group, "group")
        if self.eps < 0:
            raise OpError(("eps",), f"`eps` is {self.eps}, which is negative", "try 1e-6")
        if group > limits.NORM_COLUMNS:
            message = f"a norm spans at most {limits.NORM_COLUMNS:,} columns, not {group:,}"
            raise OpError(("group", "in"), message, "use a smaller size, or set `group`")
        if self.offset and self.weight is None:
            message = "`offset` is added to the weight, and there is none"
            raise OpError(("offset",), message, "name a weight, or multiply in a step of its own")
        return group

    def normalise(self, builder: Builder, x: Expr, group: int) -> Expr:
        normalised = x * Unary("rsqrt", Mean(x * x, group) + self.eps)
        if self.weight is None:
            return normalised
        role: Role = "bias" if self.offset else "scale"
        scale = builder.vector(f"{self.weight}.weight", group, role, x.size)
        return normalised * (scale + self.offset if self.offset else scale)

    def build(self, builder: Builder) -> Expr:
        return self.normalise(builder, self.x, self.checked_group())


class LayerNorm(RmsNorm):
    """The RMS norm of x - mean(x), and perhaps a bias."""

    bias: bool = Field(False, description="Whether to add the tensor `<weight>.bias`.")

    def build(self, builder: Builder) -> Expr:
        x, group = self.x, self.checked_group()
        normalised = self.normalise(builder, x - Mean(x, group), group)
        if not self.bias:
            return normalised
        if self.weight is None:
            message = "the bias is named after the weight, and there is none"
            raise OpError(("bias",), message, "name a weight, or add a `weight` op's value")
        return normalised + builder.vector(f"{self.weight}.bias", group, "bias", x.size)
