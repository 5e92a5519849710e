from functools import reduce
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from mpkspec.ir.expr import Earlier, Expr, Vector
from mpkspec.ir.ops.base import Builder, Op, Operand
from mpkspec.ir.selection import Selection
from mpkspec.ir.state import Tail
from mpkspec.ir.values import Tensor
from mpkspec.schema import limits
from mpkspec.schema.validation import not_a_flag


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _some_of(tensor: Tensor, name: str, count: int, *selections: Selection) -> Expr:
    for selection in selections:
        tensor = tensor.select(f"{tensor.stored[0].name}_{name}", count, selection)
    return Vector(tensor, count, None)


class Convolution(Op):
    """A causal convolution over positions, of each column alone. Before position 0 is zero."""

    fits_in_expert: ClassVar[bool] = False

    x: Annotated[list[Operand], BeforeValidator(_listed)] = Field(
        alias="in",
        min_length=1,
        description="A value, or a list of values that take the weight's channels in turn.",
    )
    weight: str = Field(description="The name of a tensor [channels, 1, width], without `.weight`.")
    width: Annotated[int, BeforeValidator(not_a_flag)] = Field(
        ge=2,
        le=limits.CONVOLUTION_WIDTH,
        description="How many positions one sees, itself among them.",
    )
    bias: bool = Field(False, description="Whether to add the tensor `<weight>.bias`.")

    def build(self, builder: Builder) -> list[Expr]:
        *starts, channels = accumulate((x.size for x in self.x), initial=0)
        shape = channels, 1, self.width
        filters = builder.tensor(f"{self.weight}.weight", shape, "filter").flattened()
        bias = builder.tensor(f"{self.weight}.bias", (channels,), "bias") if self.bias else None
        results = []
        for x, start in zip(self.x, starts, strict=True):
            own = Selection(start, x.size, channels, channels)
            tail = Tail(builder.qualified(f"tail_{start}"), x.size, self.width)
            terms = [
                _some_of(
                    filters, "tap", x.size, Selection(tap, 1, self.width, filters.elements), own
                )
                * Earlier(x, tail, self.width - 1 - tap)
                for tap in range(self.width)
            ]
            terms += [_some_of(bias, "part", x.size, own)] if bias else []
            results.append(reduce(Expr.__add__, terms))
        return results
