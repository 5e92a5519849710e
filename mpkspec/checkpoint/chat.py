"""Renders a checkpoint's chat template, in a sandbox, with what transformers gives it."""

import json
from datetime import datetime
from typing import Any

from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mpkspec.errors import InputError


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012  (jinja2 declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> None:
    raise ValueError(message)


def render_chat(template: str, messages: list[dict[str, str]], tokens: dict[str, str]) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    names: dict[str, Any] = {
        **tokens,
        "messages": messages,
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        "raise_exception": _refuse,
        "strftime_now": datetime.now().strftime,
    }
    try:
        return environment.from_string(template).render(names)
    except Exception as error:  # a template can fail in any way that Python can
        raise InputError(f"the checkpoint's chat template failed: {error}") from None
