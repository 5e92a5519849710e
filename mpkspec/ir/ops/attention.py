from pydantic import Field

from mpkspec.ir.expr import Attend, Expr
from mpkspec.ir.ops.base import Builder, HeadDim, Number, Op, Operand, OpError, count_groups


class Attention(Op):
    """Causal attention with a KV cache. Adjacent query heads share a KV head."""

    q: Operand = Field(description="The queries, head after head.")
    k: Operand = Field(description="The keys.")
    v: Operand = Field(description="The values.")
    head_dim: HeadDim = Field(description="The columns of one head.")
    scale: Number | None = Field(
        None, description="Multiplies the scores. The default is head_dim ** -0.5."
    )

    def build(self, builder: Builder) -> Expr:
        heads = count_groups(self.q, "q", self.head_dim, "head_dim")
        kv_heads = count_groups(self.k, "k", self.head_dim, "head_dim")
        if self.v.size != self.k.size:
            message = f"`v` has {self.v.size} columns, but `k` has {self.k.size}"
            raise OpError(("v", "k"), message, "give keys and values the same size")
        if heads % kv_heads:
            message = f"{heads} query heads cannot share {kv_heads} KV heads equally"
            raise OpError(("k", "q"), message, "the KV heads must divide the query heads")
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        return Attend(self.q, self.k, self.v, builder.cache(kv_heads, self.head_dim), scale)
