"""Where a step stands while a spec is unrolled: its constants, its prefix and its expert."""

import re
from dataclasses import dataclass
from typing import Any

from mpkspec.errors import suggest
from mpkspec.ir.expr import Column
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import already_reported, spec_error
from mpkspec.schema.document import EXPERT
from mpkspec.schema.source import Span
from mpkspec.schema.validation import describe
from mpkspec.schema.yaml_tree import BROKEN, Node

Params = tuple[str, ...]  # that something was computed from, the most direct first


@dataclass(frozen=True)
class Frame:
    constants: dict[str, Any]
    params_of: dict[str, Params]
    prefix: str = ""
    callers: tuple[Span, ...] = ()
    depth: int = 0
    expert: Column | None = None  # inside `experts`: the slot of the route that is being unrolled
    experts: int = 0  # and how many the route chooses among

    def join(self, name: str) -> str:
        return ".".join(part for part in (self.prefix, name) if part)

    def refuse_in_expert(self, op: Node) -> None:
        if self.expert:
            message = f"`{op.value}` cannot be one of an expert's steps"
            raise spec_error("step", op.span, message, "move this step out of `experts`")


def insert_constants(node: Node, frame: Frame) -> str:
    """A name with each `$constant` replaced. `$expert` stays, and makes a stack of weights."""

    def constant(match: re.Match[str]) -> str:
        if match[0] == EXPERT and frame.expert:
            return EXPERT
        if match[1] not in frame.constants:
            help = suggest(match[1], frame.constants, "constants")
            raise spec_error("unknown-name", node.span, f"`{match[0]}` names no constant", help)
        value = frame.constants[match[1]]
        if value is BROKEN:
            raise already_reported()
        if type(value) not in (int, str):
            message = f"`{match[0]}` is {describe(value)}, which cannot be part of a name"
            raise spec_error("type", node.span, message, "use a whole number or text")
        return str(value)

    if " if " in node.value:
        message, help = "a tensor's name is text, not an expression", "choose with an `if:` step"
        raise spec_error("type", node.span, message, help)
    name = re.sub(r"\$(\w*)", constant, node.value)
    if len(frame.join(name)) > limits.NAME_CHARACTERS:
        message = f"this name is longer than {limits.NAME_CHARACTERS} characters with its prefix"
        raise spec_error("limit", node.span, message, "shorten it")
    return name
