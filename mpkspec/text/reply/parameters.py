"""Arguments that are written one by one as bare text, which only the tool's schema can type."""

import json
from typing import Any

from mpkspec.text.reply.wanted import Schema

_MOST_SCHEMAS = 256  # that are read for one parameter; references can form a circle
_COMBINERS = ("anyOf", "oneOf", "allOf")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which templates write
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def _target(reference: str, root: Schema) -> Any:
    place: Any = root
    for part in reference.split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        place = place.get(key) if isinstance(place, dict) else None
    return place


def reachable(schema: Any, root: Schema) -> list[Schema]:
    """A schema, and those that it refers to or combines."""
    found = [schema] if isinstance(schema, dict) else []
    for each in found:  # which grows
        inner = [s for key in _COMBINERS if isinstance(each.get(key), list) for s in each[key]]
        if isinstance(reference := each.get("$ref"), str):
            inner.append(_target(reference, root))
        found += [s for s in inner if isinstance(s, dict)][: _MOST_SCHEMAS - len(found)]
    return found


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a value may have, with `number` for integers. Empty if none is named."""
    names: list[Any] = []
    for each in reachable(schema, root):
        named = each.get("type") or [_TYPES.get(type(v)) for v in listed_values(each) or ()]
        names += named if isinstance(named, list) else [named]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def schema_of(key: str, root: Schema) -> Any:
    for each in reachable(root, root):
        if isinstance(properties := each.get("properties"), dict) and key in properties:
            return properties[key]
    return root.get("additionalProperties")


_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "nullable"}
_BARE_KEYWORDS = {"type", "enum", "const", "anyOf", "$ref", *_NOTES}


def is_bare_text(schema: Any, root: Schema) -> bool:
    """Whether a grammar writes the value without quotes. It writes all others as JSON."""
    is_plain = all(each.keys() <= _BARE_KEYWORDS for each in reachable(schema, root))
    return is_plain and types_of(schema, root) - {"null"} == {"string"}


def _not_json(word: str) -> None:
    raise ValueError(word)


def as_json(text: str, types: set[str]) -> str:
    """Text that is no value of another allowed type stays a string."""
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES[type(json.loads(written, parse_constant=_not_json))]
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    if "string" in types and (kind == "string" or kind not in types):
        return json.dumps(text, ensure_ascii=False)
    return written
