"""What every op is made of."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Protocol

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator

from mpkspec.ir.expr import Expr
from mpkspec.ir.values import Array, Cache, Role, Tensor
from mpkspec.schema import limits
from mpkspec.schema.document import Section
from mpkspec.schema.evaluate import Symbolic
from mpkspec.schema.validation import describe


class Tokens(Symbolic):
    """The model's input: a token id for each row."""

    def __str__(self) -> str:
        return "the token ids"


def _operand(given: Any) -> Expr:
    if not isinstance(given, Expr):
        raise ValueError(f"expected a value from an earlier step, not {describe(given)}")
    return given


def _not_a_flag(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError(f"expected a number, not {describe(given)}")
    return given


Operand = Annotated[Expr, PlainValidator(_operand)]
Size = Annotated[int, Field(ge=1, le=limits.SIZE), BeforeValidator(_not_a_flag)]
Number = Annotated[float, Field(ge=-3e38, le=3e38), BeforeValidator(_not_a_flag)]
HeadDim = Annotated[int, Field(ge=1, le=limits.HEAD_DIM), BeforeValidator(_not_a_flag)]


class OpError(Exception):
    """Settings that are each valid, but not together. The first of `keys` is the most to blame."""

    def __init__(self, keys: tuple[str, ...], message: str, help: str) -> None:
        super().__init__(message)
        self.keys, self.message, self.help = keys, message, help


class Builder(Protocol):
    """Gives an op what lives outside its expression. Names are relative to the step's prefix."""

    def tensor(self, name: str, shape: tuple[int, ...], role: Role) -> Tensor: ...

    def constant(self, name: str, data: Array) -> Tensor: ...

    def cache(self, heads: int, head_dim: int) -> Cache: ...


class Op(Section, ABC):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    names: ClassVar[tuple[str, ...]] = ("weight",)  # settings that are text, not expressions

    @abstractmethod
    def build(self, builder: Builder) -> Expr: ...


def count_groups(operand: Expr, operand_key: str, group: int, group_key: str) -> int:
    if operand.size % group:
        message = f"the {operand.size} columns of `{operand_key}` do not split into runs of {group}"
        raise OpError(
            (group_key, operand_key), message, f"make the size a multiple of `{group_key}`"
        )
    return operand.size // group
