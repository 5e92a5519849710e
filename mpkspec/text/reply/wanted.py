"""What a request asks of a reply: the tools that it may or must call, and the form of its text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mpkspec.arguments import shown
from mpkspec.errors import FieldError, suggest
from mpkspec.text.messages import expect, json_text
from mpkspec.text.reply.markers import NAME
from mpkspec.text.reply.pattern import Pattern, check_pattern

Schema = dict[str, Any]

MOST_TOOLS = 512
ANY_OBJECT: Schema = {"type": "object"}  # the schema of OpenAI's `json_object`
_NO_PARAMETERS: Schema = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    field: str  # that holds the parameters in the request
    is_strict: bool = False


@dataclass(frozen=True)
class Wanted:
    listed: list[dict[str, Any]] | None = None  # the tools, as the template gets them
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called
    must_call: bool = False
    several_calls: bool = True
    schema: Schema | None = None
    limits_names: bool = False  # the template shows tools that must not be called
    pattern: Pattern | None = None  # in place of a schema

    @property
    def content_field(self) -> str | None:
        """The option that limits the content, if one does."""
        if self.pattern:
            return self.pattern.field
        return None if self.schema is None else "schema"

    @property
    def forbids_prose(self) -> bool:
        return self.must_call or bool(self.content_field)

    @property
    def is_constrained(self) -> bool:
        is_any_strict = any(tool.is_strict for tool in self.tools.values())
        return self.forbids_prose or self.limits_names or is_any_strict

    def checks(self, tool: Tool | None) -> bool:
        """Whether a grammar holds a call to its tool's schema."""
        return self.forbids_prose or bool(tool and tool.is_strict)

    def with_free_calls(self) -> "Wanted":
        tools = {name: replace(tool, is_strict=False) for name, tool in self.tools.items()}
        return replace(self, tools=tools, limits_names=False)


def _tool(place: str, given: Any) -> Tool:
    if (kind := expect(place, given, dict).get("type", "function")) != "function":
        raise FieldError(f"{place}.type", f"is {shown(kind)}; only `function` is supported")
    function = expect(f"{place}.function", given.get("function"), dict)
    name = expect(f"{place}.function.name", function.get("name"), str)
    if not re.fullmatch(NAME, name):
        problem = 'must have 1 to 128 characters, and no space or any of <>[]{}"\\'
        raise FieldError(f"{place}.function.name", problem)
    strict = function.get("strict")
    is_strict = strict is not None and expect(f"{place}.function.strict", strict, bool)
    place, parameters = f"{place}.function.parameters", function.get("parameters")
    parameters = {} if parameters is None else expect(place, parameters, dict)
    return Tool(name, parameters or _NO_PARAMETERS, place, is_strict)


def _tools(listed: Any) -> dict[str, Tool]:
    if len(expect("tools", listed, list)) > MOST_TOOLS:
        raise FieldError("tools", f"has {len(listed):,} entries; the limit is {MOST_TOOLS}")
    json_text("tools", listed)
    tools: dict[str, Tool] = {}
    for index, given in enumerate(listed):
        tool = _tool(f"tools[{index}]", given)
        if tools.setdefault(tool.name, tool) is not tool:
            raise FieldError(f"tools[{index}].function.name", f"repeats {shown(tool.name)}")
    return tools


def _named(choice: Any, tools: Mapping[str, Tool]) -> Tool:
    is_function = isinstance(choice, dict) and choice.get("type", "function") == "function"
    function = choice.get("function") if is_function else None
    name = function.get("name") if isinstance(function, dict) else choice
    if not isinstance(name, str):
        problem = (
            f"must be auto, none, required, one function or allowed_tools, not {shown(choice)}"
        )
        raise FieldError("tool_choice", problem)
    if name not in tools:
        problem = f"names {shown(name)}, which is no tool; {suggest(name[:200], tools, 'tools')}"
        raise FieldError("tool_choice", problem)
    return tools[name]


def _allowed(given: Any, tools: Mapping[str, Tool]) -> tuple[str, dict[str, Tool]]:
    """The mode, and the tools that may be called. The template still gets them all."""
    place = "tool_choice.allowed_tools"
    if (mode := expect(place, given, dict).get("mode")) not in ("auto", "required"):
        raise FieldError(f"{place}.mode", f"must be auto or required, not {shown(mode)}")
    if not (listed := expect(f"{place}.tools", given.get("tools"), list)):
        raise FieldError(f"{place}.tools", "must not be empty")
    return mode, {tool.name: tool for tool in (_named(choice, tools) for choice in listed)}


def _wanted_calls(tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> Wanted:
    known = _tools([] if tools is None else tools)
    several = parallel_tool_calls is None or expect(
        "parallel_tool_calls", parallel_tool_calls, bool
    )
    listed = list(tools) if known else None
    if tool_choice in (None, "auto", "none"):
        return Wanted(listed, {} if tool_choice == "none" else known, False, several)
    if not known:
        raise FieldError("tool_choice", "can only be auto or none, since there are no `tools`")
    if tool_choice == "required":
        return Wanted(listed, known, True, several)
    if isinstance(tool_choice, dict) and tool_choice.get("type") == "allowed_tools":
        mode, allowed = _allowed(tool_choice.get("allowed_tools"), known)
        return Wanted(listed, allowed, mode == "required", several, limits_names=True)
    tool = _named(tool_choice, known)
    return Wanted(listed, {tool.name: tool}, True, False)


def check_wanted(
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: Any = True,
    schema: Any = None,
    *,
    choice: Any = None,
    regex: Any = None,
    grammar: Any = None,
) -> Wanted:
    """The first three are as in OpenAI's chat API, but `tool_choice` may also be a tool's name."""
    wanted = _wanted_calls(tools, tool_choice, parallel_tool_calls)
    forms = {"schema": schema, "choice": choice, "regex": regex, "grammar": grammar}
    given = [name for name, form in forms.items() if form is not None]
    if len(given) > 1:
        raise FieldError(given[1], f"cannot be given with `{given[0]}`")
    if schema is not None:
        json_text("schema", expect("schema", schema, dict))
        return replace(wanted, schema=schema)
    return replace(wanted, pattern=check_pattern(given[0], forms[given[0]])) if given else wanted
