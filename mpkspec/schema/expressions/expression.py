"""Parses an expression: Python's spelling, a small grammar. Nothing here is ever executed."""

import ast
import keyword
import re
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache

from mpkspec.schema import limits
from mpkspec.schema.diagnostics import spec_error
from mpkspec.schema.source import Span

LITERALS = {"true": True, "false": False, "null": None}
RESERVED = {
    *("tokens", "positions", "layer", "expert"),
    *("repeat", "use", "steps", "let", "prefix"),
    *LITERALS,
}

_GRAMMAR = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.List, ast.Call, ast.IfExp),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
    *(ast.UnaryOp, ast.USub, ast.UAdd, ast.Not, ast.BoolOp, ast.And, ast.Or, ast.Load),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn),
)
_HELP = "use numbers, names, + - * / // % **, comparisons, `a if c else b`, a[i], a.b and f(a, b)"


@dataclass(frozen=True)
class Expression:
    text: str
    span: Span
    tree: ast.expr

    def span_of(self, part: ast.expr) -> Span:
        """Exact where the file holds the text as it is; else the whole expression."""
        return _inner_span(self.text, self.span, part.col_offset, part.end_col_offset or 0)


def _inner_span(text: str, span: Span, start: int, end: int) -> Span:
    at = span.text.find(text)
    if at < 0 or not text.isascii():
        return span
    return replace(span, start=span.start + at + start, end=span.start + at + max(end, start + 1))


def _check_grammar(expression: Expression, part: ast.AST, around: ast.expr, depth: int) -> None:
    around = part if isinstance(part, ast.expr) else around
    if depth > limits.EXPRESSION_DEPTH:
        message = f"this expression is nested more than {limits.EXPRESSION_DEPTH} deep"
        raise spec_error("limit", expression.span, message, "split it into several steps")
    if (
        not isinstance(part, _GRAMMAR)
        or (isinstance(part, ast.Call) and not isinstance(part.func, ast.Name))
        or (isinstance(part, ast.Constant) and not isinstance(part.value, int | float | str | None))
    ):
        help = "write a power as `a ** b`" if isinstance(part, ast.BitXor) else _HELP
        raise spec_error("syntax", expression.span_of(around), "an expression cannot do this", help)
    for child in ast.iter_child_nodes(part):
        _check_grammar(expression, child, around, depth + 1)


@lru_cache(maxsize=1024)
def parse_expression(written: str, span: Span) -> Expression:
    text = written.strip().replace("\n", " ")
    if len(text) > limits.EXPRESSION_CHARACTERS:
        message = f"this expression is longer than {limits.EXPRESSION_CHARACTERS:,} characters"
        raise spec_error("limit", span, message, "split it into several steps")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        at = min((error.offset or len(text)) - 1, len(text) - 1)
        place, cause = _inner_span(text, span, max(at, 0), at + 1), error.msg.partition(". ")[0]
        raise spec_error("syntax", place, f"cannot read this expression: {cause}", _HELP) from None
    except (ValueError, RecursionError, MemoryError):
        raise spec_error("syntax", span, "cannot read this expression", _HELP) from None
    expression = Expression(text, span, tree)
    _check_grammar(expression, tree, tree, 0)
    return expression


def check_name(name: str, span: Span, what: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
        help = "a name is up to 64 ASCII letters, digits and underscores, and starts with a letter"
        raise spec_error("name", span, f"`{name}` cannot be the name of a {what}", help)
    if name in RESERVED or keyword.iskeyword(name):
        message = f"`{name}` is a keyword, so it cannot be the name of a {what}"
        raise spec_error("name", span, message, "choose another name")
