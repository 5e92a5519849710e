"""Runs pydantic on part of a spec, and turns its complaints into diagnostics."""

import json
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from mpkspec.errors import suggest
from mpkspec.schema.diagnostics import Diagnostic, SpecError
from mpkspec.schema.yaml_tree import BROKEN, Node

Model = TypeVar("Model", bound=BaseModel)
Path = tuple[int | str, ...]

_EXPECTED = {
    "dict_type": "be a mapping",
    "model_type": "be a mapping",
    "list_type": "be a list",
    "string_type": "be text",
    "string_too_short": "not be empty",
    "bool_type": "be true or false",
    "int_type": "be a whole number",
    "int_from_float": "be a whole number",
    "int_parsing": "be a whole number",
    "float_type": "be a number",
    "float_parsing": "be a number",
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


def not_a_flag(given: Any) -> Any:
    """pydantic would take true for 1."""
    if isinstance(given, bool):
        raise ValueError(f"this is not a switch, so it cannot be {describe(given)}")
    return given


def describe(value: Any) -> str:
    """A value as a message shows it."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool | int | float | str):
        text = json.dumps(value, ensure_ascii=False)
        return text if len(text) <= 40 else text[:37] + "..."
    return str(value)


def field_names(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def descend(node: Node, path: Path) -> Node:
    """The node at `path`, or the last one on the way there."""
    for part in path:
        if isinstance(node.value, list) and isinstance(part, int) and part < len(node.value):
            node = node.value[part]
        elif child := node.get(str(part)):
            node = child
    return node


def _types_in(annotation: Any) -> list[Any]:
    return [annotation, *(kind for inner in get_args(annotation) for kind in _types_in(inner))]


def _model_at(model: type[BaseModel], path: Path) -> type[BaseModel]:
    for part in path:
        for name, field in model.model_fields.items():
            for kind in _types_in(field.annotation):
                is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
                if is_model and part == (field.alias or name):
                    model = kind
    return model


def _diagnose(model: type[BaseModel], node: Node, problem: Any) -> Diagnostic:
    path = problem["loc"]
    place, owner = descend(node, path), _model_at(model, path[:-1])
    key = str(path[-1]) if path else ""
    fields = dict(zip(field_names(owner), owner.model_fields.values(), strict=True))
    purpose = f"`{key}`: {fields[key].description}" if key in fields else ""
    if problem["type"] == "extra_forbidden":
        help = suggest(key, fields, "keys")
        return Diagnostic("unknown-key", place.key_span, f"unknown key `{key}`", help)
    if problem["type"] == "missing":
        return Diagnostic(f"missing-{key}", place.span, f"`{key}` is missing", f"add {purpose}")
    subject = f"`{'.'.join(map(str, path))}`" if path else "this"
    if problem["type"] == "value_error":
        message = f"{subject}: {problem['ctx']['error']}"
    elif problem["type"] == "too_long":
        message = f"{subject} has more than {problem['ctx']['max_length']:,} entries"
    else:
        expected = _EXPECTED.get(problem["type"], problem["msg"].removeprefix("Input should "))
        message = f"{subject} must {expected}, but is {describe(problem['input'])}"
    has_purpose = key in fields and fields[key].description
    return Diagnostic("value", place.span, message, purpose if has_purpose else "see docs/spec.md")


def check(model: type[Model], node: Node, data: Any) -> Model | list[tuple[Path, Diagnostic]]:
    """The model, or the diagnostics with the path of each."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [p for p in error.errors() if p["input"] is not BROKEN]
    found = [(problem["loc"], _diagnose(model, node, problem)) for problem in problems]
    # A misspelt key is one mistake, not an unknown key and a missing one.
    helps = {diagnostic.help for _, diagnostic in found}
    return [(p, d) for p, d in found if not p or f"did you mean `{p[-1]}`?" not in helps]


def validate(model: type[Model], node: Node) -> Model:
    result = check(model, node, node.plain())
    if isinstance(result, list):
        raise SpecError(*(diagnostic for _, diagnostic in result))
    return result
