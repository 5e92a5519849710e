from typing import ClassVar

from pydantic import Field

from mpkspec.ir.expr import Attend, Expr, Score, sources
from mpkspec.ir.ops.base import Builder, HeadDim, Number, Op, Operand, OpError, Size, count_groups


class Attention(Op):
    """Causal attention with a KV cache. Adjacent query heads share a KV head."""

    names: ClassVar[tuple[str, ...]] = ("sinks",)
    bound: ClassVar[dict[str, Expr]] = {"score": Score()}
    fits_in_expert: ClassVar[bool] = False

    q: Operand = Field(description="The queries, head after head.")
    k: Operand = Field(description="The keys.")
    v: Operand = Field(description="The values.")
    head_dim: HeadDim = Field(description="The columns of one head.")
    scale: Number | None = Field(
        None, description="Multiplies the scores. The default is head_dim ** -0.5."
    )
    window: Size | None = Field(
        None, description="How many tokens one sees, itself among them. The default is all."
    )
    score: Operand | None = Field(
        None, description="What the softmax takes, as an expression of the scaled `score`."
    )
    sinks: str | None = Field(
        None, description="The name of a vector with one more score for each query head."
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
        score = self.score or Score()
        if sources(score):
            message = "`score` can use only `score` and constants"
            raise OpError(("score",), message, "write, for example, tanh(score / 50) * 50")
        sinks = None if self.sinks is None else builder.tensor(self.sinks, (heads,), "scale")
        cache = builder.cache(kv_heads, self.head_dim, self.window)
        return Attend(self.q, self.k, self.v, cache, scale, score, sinks)
