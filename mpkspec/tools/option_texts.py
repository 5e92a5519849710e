"""Options of `run` and `chat` that are more than a number or a word."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mpkspec.arguments import shown
from mpkspec.errors import InputError
from mpkspec.files import parse_json


def parse_biases(texts: Iterable[str]) -> dict[int, float]:
    biases = {}
    for text in texts:
        token, _, bias = text.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise InputError(
                f"--logit-bias takes ID=BIAS, like 42=-100, not {shown(text)}"
            ) from None
    return biases


def parse_variables(texts: Iterable[str]) -> dict[str, Any]:
    """A value is JSON if it reads as JSON, and otherwise text."""
    variables: dict[str, Any] = {}
    for text in texts:
        if not (match := re.fullmatch(r"(\w+)=(.*)", text, re.DOTALL)):
            raise InputError(f"--template-var takes NAME=VALUE, not {shown(text)}")
        name, value = match.groups()
        variables[name] = value
        with suppress(InputError):  # as text, Python's `False` would count as true
            variables[name] = parse_json(
                value.lower() if value in ("True", "False") else value, name
            )
    return variables
