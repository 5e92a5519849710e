"""Reads JSON within limits, and says on which line a mistake or a key is."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from mpkspec.errors import InputError
from mpkspec.files import read_text

_JSON_BYTES = 100_000_000
_JSON_VALUES = 2_000_000  # an index of 200,000 tensors and their scales has 400,000
_JSON_DEPTH = 64
_LOCATED_CHARACTERS = 2_000_000  # the largest config. In longer JSON, keys get no line numbers

KeyPath = tuple[str, ...]

log = logging.getLogger("mpkspec")


def is_nested_beyond(value: Any, depth: int) -> bool:
    """Whether its lists and mappings go more than `depth` levels deep, as a circular one's do."""
    level = [value]
    for _ in range(depth + 1):
        inner = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not inner:
            return False
        level = [x for item in inner for x in (item.values() if isinstance(item, dict) else item)]
    return True


def parse_json(text: str, name: object, line: int = 1) -> Any:
    """`text` begins at that line of the file `name`. Of a repeated key, the last wins."""
    # Counted in the text, since a parsed value takes thirty times the memory of `[],`.
    if sum(map(text.count, ",[{")) > _JSON_VALUES:
        raise InputError(f"{name} has more than the limit of {_JSON_VALUES:,} JSON values")
    repeats: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(made := dict(pairs)) < len(pairs) and not repeats:
            repeats.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return made

    try:
        data = json.loads(text, object_pairs_hook=mapping)
    except json.JSONDecodeError as error:
        place = f"{name}:{line + error.lineno - 1}:{error.colno}"
        raise InputError(f"{place}: bad JSON: {_json_mistake(error)}") from None
    except ValueError:
        raise InputError(f"{name} holds a number with too many digits") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    if is_nested_beyond(data, _JSON_DEPTH):
        raise InputError(f"{name} is nested too deeply")
    if repeats:  # no error, as transformers takes such a file and one on the Hub cannot be mended
        _warn_of_repeat(text, repeats[0], name, line)
    return data


def _json_mistake(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip(", \n")
    if not before and not after:
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith("```"):
        return "remove the Markdown fence (```) around it"
    if after.startswith(("}", "]")) and "," in (before[-1:], error.doc[error.pos]):
        return "JSON has no comma before a closing bracket"
    if error.doc.startswith("\t", error.pos):
        return "write a tab inside quotes as \\t"
    return error.msg


def _located_keys(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Each key of valid JSON, with its line counted from 0. `json` keeps no places, but YAML does.

    JSON is YAML, but for tabs and some escapes and characters, which are blanked out here. Nothing
    is found in the rest of what YAML refuses, such as a key on another line than its colon.
    """
    import yaml  # slow to import

    def under(node: yaml.Node | None, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                yield from under(item, (*path, str(index)))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                inner = (*path, json.loads(text[key.start_mark.index : key.end_mark.index]))
                yield inner, key.start_mark.line
                yield from under(value, inner)

    if len(text) <= _LOCATED_CHARACTERS:
        blanked = re.sub(r"\\.|[^\n -~]", lambda found: " " * len(found[0]), text)
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        with suppress(yaml.YAMLError):
            yield from under(yaml.compose(blanked, loader), ())


def _warn_of_repeat(text: str, key: str, name: object, first_line: int) -> None:
    seen = set()
    for path, line in _located_keys(text):
        if path in seen:
            key, name = path[-1], f"{name}:{first_line + line}"
            break
        seen.add(path)
    quoted = json.dumps(key, ensure_ascii=False)[:80]
    _warn_once(f"{name}: {quoted} is given twice, and the last one counts")


def key_lines(path: Path, inside: str) -> dict[KeyPath, int]:
    """Each key of a valid JSON object, by its path. Those under `inside` also stand at the top."""
    lines = {key: line + 1 for key, line in _located_keys(read_text(path, _JSON_BYTES))}
    return lines | {key[1:]: line for key, line in lines.items() if key[0] == inside and key[1:]}


@cache
def _warn_once(message: str) -> None:
    """A command may read a config several times."""
    log.warning("%s", message)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, _JSON_BYTES), path)


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(data := read_json(path), dict):
        raise InputError(f"{path} must hold a JSON object")
    return data
