"""Evaluates expressions. Constants fold here; arithmetic on a model's values goes to an Algebra."""

import ast
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mpkspec.errors import suggest
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import SpecError, already_reported, spec_error
from mpkspec.schema.expressions.budget import Budget
from mpkspec.schema.expressions.expression import LITERALS, Expression, parse_expression
from mpkspec.schema.source import Span
from mpkspec.schema.validation import describe
from mpkspec.schema.yaml_tree import BROKEN, Node

_MINUS = "negative"  # the name that `-x` is applied by, which a spec cannot call
_ARITHMETIC: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    _MINUS: operator.neg,
    "**": lambda a, b: a**b if abs(b) <= 64 else math.pow(a, b),
    "min": min,
    "max": max,
    "abs": abs,
    "int": math.trunc,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "tanh": math.tanh,
    "floor": math.floor,
    "ceil": math.ceil,
}
_LARGEST = 3e38  # about the largest float32


class Symbolic:
    """Something that is known only when the model runs."""


class Algebra(ABC):
    """Builds arithmetic on Symbolic operands."""

    functions: Collection[str]

    @abstractmethod
    def apply(self, name: str, args: Sequence[Any], span: Span) -> Any: ...


@dataclass(frozen=True)
class Function:
    arguments: tuple[str, ...]
    body: Node


@dataclass
class Scope:
    """What expressions can see. `read` collects the names that they have used."""

    names: Mapping[str, Any]
    constants: Mapping[str, Any]  # what the body of a function sees besides its arguments
    functions: Mapping[str, Function | None]  # None where the definition was faulty
    algebra: Algebra | None = None
    read: set[str] = field(default_factory=set)
    budget: Budget = field(default_factory=Budget)  # which scopes may share

    def evaluate(self, node: Node) -> Any:
        """Text is an expression. In a mapping, a word that names nothing stays text."""
        if node.value is BROKEN:
            raise already_reported()
        self.budget.spend(1, node.span)
        if isinstance(node.value, list):
            return self.budget.weighed([self.evaluate(item) for item in node.value], node.span)
        if isinstance(node.value, dict):
            entries = {key: self._entry(item) for key, item in node.value.items()}
            return self.budget.weighed(entries, node.span)
        return _Evaluation(self, [0], 0).node(node)

    def _entry(self, node: Node) -> Any:
        word = isinstance(node.value, str) and node.value.isidentifier()
        return node.value if word and node.value not in self.names else self.evaluate(node)

    def condition(self, node: Node) -> bool:
        return _truth(self.evaluate(node), node.span)


def _constant(value: Any, span: Span) -> Any:
    if isinstance(value, Symbolic):
        message = "this is known only when the model runs, but a constant is needed"
        raise spec_error("not-constant", span, message, "use params, `let` constants and `layer`")
    return value


def _truth(value: Any, span: Span) -> bool:
    if isinstance(value, str):
        message = f"a condition must be true or false, but this is the text {describe(value)}"
        raise spec_error("type", span, message, "write `true` or `false`, or compare with `==`")
    return bool(_constant(value, span))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass
class _Evaluation:
    scope: Scope
    visited: list[int]  # one counter, shared with the functions that this calls
    depth: int
    expression: Expression = field(init=False)

    def node(self, node: Node) -> Any:
        if not isinstance(node.value, str):
            return node.value
        self.expression = parse_expression(node.value, node.span)
        return self.visit(self.expression.tree)

    def error(self, code: str, part: ast.expr, message: str, help: str) -> SpecError:
        return spec_error(code, self.expression.span_of(part), message, help)

    def visit(self, part: ast.expr) -> Any:
        self.scope.budget.spend(1, self.expression.span)
        self.visited[0] += 1
        if self.visited[0] > limits.EXPRESSION_NODES or self.depth > 2 * limits.EXPRESSION_DEPTH:
            message = "this expression grows too large when its functions are expanded"
            raise self.error("limit", part, message, "a function must not call itself")
        self.depth += 1
        result = self.dispatch(part)
        self.depth -= 1
        return result

    def constant(self, part: ast.expr) -> Any:
        value = self.visit(part)
        return _constant(value, self.expression.span_of(part))

    def weighed(self, value: Any, part: ast.expr) -> Any:
        return self.scope.budget.weighed(value, self.expression.span_of(part))

    def holds(self, part: ast.expr) -> bool:
        return _truth(self.visit(part), self.expression.span_of(part))

    def dispatch(self, part: ast.expr) -> Any:
        match part:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.name(name, part)
            case ast.List(items):
                return self.weighed([self.constant(item) for item in items], part)
            case ast.Attribute(owner, key):
                return self.item(self.constant(owner), key, part)
            case ast.Subscript(owner, index):
                return self.item(self.constant(owner), self.constant(index), part)
            case ast.IfExp(test, then, otherwise):
                return self.visit(then if self.holds(test) else otherwise)
            case ast.BoolOp(kind, items):
                for item in items[:-1]:
                    if bool(value := self.constant(item)) == isinstance(kind, ast.Or):
                        return value
                return self.visit(items[-1])
            case ast.UnaryOp(ast.Not(), operand):
                return not self.holds(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return self.apply(_MINUS, [self.visit(operand)], part)
            case ast.UnaryOp(_, operand):
                return self.visit(operand)
            case ast.BinOp(left, kind, right):
                operands = [self.visit(left), self.visit(right)]
                return self.apply(_ARITHMETIC[type(kind)], operands, part)
            case ast.Compare():
                return self.compare(part)
            case ast.Call(ast.Name(name) as callee, args):
                return self.call(name, [self.visit(arg) for arg in args], callee, part)
        raise AssertionError(f"the grammar lets {part} through")

    def name(self, name: str, part: ast.expr) -> Any:
        if name in LITERALS:
            return LITERALS[name]
        if name not in self.scope.names:
            help = suggest(name, self.scope.names, "names")
            raise self.error("unknown-name", part, f"nothing is named `{name}` here", help)
        self.scope.read.add(name)
        if (value := self.scope.names[name]) is BROKEN:
            raise already_reported()
        return value

    def item(self, owner: Any, key: Any, part: ast.expr) -> Any:
        if isinstance(owner, dict) and isinstance(key, str):
            if key in owner:
                return owner[key]
            help = suggest(key, owner, "keys")
        elif isinstance(owner, list | str) and type(key) is int:
            if -len(owner) <= key < len(owner):
                return owner[key]
            help = f"it has {len(owner)} entries, counted from 0"
        else:
            help = "a list takes a whole number, and a mapping a key"
        raise self.error("index", part, f"{describe(owner)} has no entry {describe(key)}", help)

    def compare(self, part: ast.Compare) -> bool:
        values = [
            self.weighed(self.constant(side), side) for side in (part.left, *part.comparators)
        ]
        try:
            sides = zip(part.ops, values, values[1:], strict=False)
            return all(_COMPARISONS[type(kind)](a, b) for kind, a, b in sides)
        except TypeError:
            message = f"cannot compare {' with '.join(map(describe, values))}"
            raise self.error("type", part, message, "only == and != take any two values") from None

    def call(self, name: str, args: list[Any], callee: ast.expr, part: ast.expr) -> Any:
        scope = self.scope
        if name not in scope.functions:
            built_in = {"len", *_ON_NUMBERS, *(scope.algebra.functions if scope.algebra else ())}
            known = [*scope.functions, *filter(str.isidentifier, built_in - {_MINUS})]
            if name not in known:
                help = suggest(name, known, "functions")
                raise self.error("unknown-name", callee, f"there is no function `{name}`", help)
            return self.length(args, part) if name == "len" else self.apply(name, args, part)
        function = scope.functions[name]
        if function is None:
            raise already_reported()
        if len(args) != len(function.arguments):
            message = f"`{name}` takes {len(function.arguments)} arguments, not {len(args)}"
            raise self.error(
                "call", part, message, f"write {name}({', '.join(function.arguments)})"
            )
        names = {**scope.constants, **dict(zip(function.arguments, args, strict=True))}
        inner = _Evaluation(replace(scope, names=names), self.visited, self.depth)
        return inner.node(function.body)

    def length(self, args: list[Any], part: ast.expr) -> int:
        if len(args) != 1 or not isinstance(args[0], list | str):
            shown = " and ".join(map(describe, args)) or "nothing"
            raise self.error(
                "type", part, f"`len` needs a list or text, not {shown}", "give it one"
            )
        return len(args[0])

    def apply(self, name: str, args: list[Any], part: ast.expr) -> Any:
        algebra = self.scope.algebra
        if algebra and (name not in _ON_NUMBERS or any(isinstance(a, Symbolic) for a in args)):
            return algebra.apply(name, args, self.expression.span_of(part))
        shown = " and ".join(map(describe, args))
        if not all(map(is_number, args)):
            raise self.error("type", part, f"`{name}` needs numbers, not {shown}", "use numbers")
        try:
            result = _ON_NUMBERS[name](*args)
        except TypeError:
            message = f"`{name}` does not take {len(args)} arguments"
            raise self.error("call", part, message, "min and max take two; others one") from None
        except (ArithmeticError, ValueError):
            result = math.nan
        if not is_number(result) or not abs(result) < _LARGEST:
            message = f"`{name}` of {shown} is not a finite float32"
            raise self.error("arithmetic", part, message, "check the params that this uses")
        return result
