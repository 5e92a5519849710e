"""The elementwise functions of the spec language. Their twins are in cuda/base/values.cuh."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpkspec.errors import suggest
from mpkspec.ir.expr import (
    Binary,
    Column,
    Constant,
    Expr,
    Position,
    Read,
    Unary,
    lift,
    reads,
    substitute,
    walk,
)
from mpkspec.ir.ops.base import Indices
from mpkspec.ir.values import Array
from mpkspec.schema.diagnostics import spec_error
from mpkspec.schema.expressions.evaluate import Algebra, is_number
from mpkspec.schema.source import Span
from mpkspec.schema.validation import describe

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

UNARY: dict[str, Callable[[Array], Array]] = {
    "negative": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
}


def _relu(x: Expr) -> Expr:
    return Binary("max", x, Constant(0.0))


def _gelu_tanh(x: Expr) -> Expr:
    return x * Unary("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def _power(base: Expr, exponent: Expr) -> Expr:
    return base * base if exponent is Constant(2.0) else Binary("pow", base, exponent)


# Under the names that Hugging Face configs give them.
ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    **dict.fromkeys(("silu", "swish"), lambda x: x * Unary("sigmoid", x)),
    "gelu": lambda x: x * 0.5 * (Unary("erf", x * math.sqrt(0.5)) + 1),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _gelu_tanh),
    "relu": _relu,
    "relu2": lambda x: _relu(x) * _relu(x),
}


def _primitive(node: Callable[..., Expr], name: str) -> Callable[..., Expr]:
    return lambda *args: node(name, *args)


_BUILDERS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (1, _primitive(Unary, name)) for name in UNARY},
    **{name: (2, _primitive(Binary, name)) for name in BINARY},
    **{name: (1, build) for name, build in ACTIVATIONS.items()},
    "**": (2, _power),
    "clamp": (3, lambda x, low, high: Binary("min", Binary("max", x, low), high)),
}


def _fold(root: Expr) -> float:
    numbers: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node in walk(root):
            if isinstance(node, Unary):
                numbers[node] = UNARY[node.function](numbers[node.arg])
            elif isinstance(node, Binary):
                numbers[node] = BINARY[node.function](numbers[node.left], numbers[node.right])
            elif isinstance(node, Constant):
                numbers[node] = np.float64(node.number)
    return float(numbers[root])


def _broadcast(operands: list[Expr]) -> list[Expr]:
    """Beside a wider value, one of a single column stands in every column."""
    if max(operand.size for operand in operands) <= 1:
        return operands
    singles = (value for value in reads(*operands) if value.size == 1)
    columns: dict[Expr, Expr] = {Read(value): Column(value, 0) for value in singles}
    return [substitute(operand, columns) for operand in operands]


def _check_sizes(operands: list[Expr], span: Span) -> None:
    sized = {operand.size: operand for operand in operands if operand.size}
    if len(sized) > 1:
        notes = [
            (value.origin.span, f"`{value.name}` has {size} columns")
            for size, operand in sized.items()
            for value in reads(operand)[:1]
        ]
        message = f"this combines values of {' and '.join(map(str, sized))} columns"
        raise spec_error(
            "shape", span, message, "give both the same size, or one a single column", *notes
        )


class ValueAlgebra(Algebra):
    """Arithmetic on a model's values, as an expression in a spec writes it."""

    functions = ("activation", *(name for name in _BUILDERS if name.isidentifier()))

    def apply(self, name: str, args: Sequence[Any], span: Span) -> Expr | float:
        if name == "activation":
            name, args = self._activation(args, span), args[1:]
        if name not in _BUILDERS:
            message = f"`{name}` works on constants, not on a model's values"
            raise spec_error(
                "not-constant", span, message, suggest("", self.functions, "functions")
            )
        count, build = _BUILDERS[name]
        if len(args) != count:
            message = f"`{name}` takes {count} argument{'s' * (count > 1)}, not {len(args)}"
            raise spec_error("call", span, message, "see the functions in docs/spec.md")
        args = [Position() if arg == Indices(are_positions=True) else arg for arg in args]
        for arg in args:
            if not isinstance(arg, Expr) and not (is_number(arg) and abs(arg) <= _LARGEST_FLOAT32):
                message = f"`{name}` needs values or float32 numbers, not {describe(arg)}"
                raise spec_error("type", span, message, "use the name of an earlier step")
        operands = _broadcast([lift(arg) for arg in args])
        _check_sizes(operands, span)
        result = build(*operands)
        if result.size or any(isinstance(arg, Expr) for arg in args):
            return result
        if not abs(number := _fold(result)) <= _LARGEST_FLOAT32:
            message = f"`{name}` of these numbers is not a finite float32"
            raise spec_error("arithmetic", span, message, "check the params that this uses")
        return number

    @staticmethod
    def _activation(args: Sequence[Any], span: Span) -> str:
        if len(args) != 2 or not isinstance(args[0], str):
            message = "`activation` takes a name and a value"
            raise spec_error("call", span, message, "write activation(hidden_act, x)")
        if args[0] not in ACTIVATIONS:
            help = suggest(args[0], ACTIVATIONS, "activations")
            raise spec_error("value", span, f"there is no activation {describe(args[0])}", help)
        return args[0]
