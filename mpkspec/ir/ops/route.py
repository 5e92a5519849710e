from typing import ClassVar

from pydantic import Field

from mpkspec.ir import expr
from mpkspec.ir.ops.base import Builder, Op, Operand, OpError, Size
from mpkspec.schema import limits


class Route(Op):
    """Chooses each position's experts, and weighs them. A tie goes to the lowest expert."""

    fits_in_expert: ClassVar[bool] = False

    scores: Operand = Field(alias="in", description="A score for each expert.")
    top: Size = Field(description="How many experts to choose.")
    softmax: bool = Field(
        True, description="The weights are the softmax of all the scores, or else the scores."
    )
    normalize: bool = Field(False, description="Scales the chosen weights to add up to one.")
    rank_by: Operand | None = Field(None, description="What to choose by, in place of the scores.")

    def build(self, builder: Builder) -> expr.Expr:
        experts, ranks = self.scores.size, self.rank_by or self.scores
        if experts > limits.EXPERTS:
            message = f"a route chooses among at most {limits.EXPERTS:,} experts, not {experts:,}"
            raise OpError(("in",), message, "give it one score for each expert")
        if self.top > (most := min(experts, limits.CHOSEN_EXPERTS)):
            message = f"a route cannot choose {self.top} of {experts} experts"
            raise OpError(("top", "in"), message, f"choose at most {most}")
        if ranks.size != experts:
            message = f"`rank_by` has {ranks.size} columns, but `in` has {experts}"
            raise OpError(("rank_by", "in"), message, "give both one for each expert")
        return expr.Route(self.scores, ranks, self.top, self.softmax, self.normalize)
