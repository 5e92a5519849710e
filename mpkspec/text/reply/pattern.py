"""What a reply's content may be held to, other than a JSON Schema."""

import re
from dataclasses import dataclass
from typing import Any

from mpkspec.errors import FieldError
from mpkspec.text.messages import expect, json_text

PATTERN_BYTES = 100_000
GBNF_RULES = 1_000  # translating them takes quadratic time

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


@dataclass(frozen=True)
class Choice:
    texts: tuple[str, ...]
    field = "choice"


@dataclass(frozen=True)
class Regex:
    text: str
    field = "regex"


@dataclass(frozen=True)
class OwnGrammar:
    lark: str
    field = "grammar"


Pattern = Choice | Regex | OwnGrammar


def _as_lark(grammar: str) -> str:
    if not _GBNF_ROOT.search(grammar):
        return grammar
    if (rules := grammar.count("::=")) > GBNF_RULES:
        raise FieldError("grammar", f"has {rules:,} rules; the limit is {GBNF_RULES:,}")
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(grammar)
    except RecursionError:
        raise FieldError("grammar", "is nested too deeply") from None
    except Exception as error:  # the library raises a bare one
        raise FieldError("grammar", f"is not valid GBNF: {str(error)[:300]}") from None


def check_pattern(field: str, given: Any) -> Pattern:
    """`field` is choice, regex or grammar."""
    if not expect(field, given, list if field == "choice" else str):
        raise FieldError(field, "must not be empty")
    if (size := len(json_text(field, given).encode())) > PATTERN_BYTES:
        raise FieldError(field, f"has {size:,} bytes; the limit is {PATTERN_BYTES:,}")
    if field == "choice":
        return Choice(tuple(expect(f"choice[{at}]", text, str) for at, text in enumerate(given)))
    if field == "grammar":
        return OwnGrammar(_as_lark(given))
    if (len(given) - len(given.rstrip("\\"))) % 2:
        raise FieldError(field, "ends in a backslash that escapes nothing")
    return Regex(given)
