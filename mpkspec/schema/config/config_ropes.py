"""Reads the rope settings of a config.json as transformers does."""

from collections.abc import Iterator
from typing import Any

from mpkspec.schema.config import rope_keys

_PARAM = "rope_parameters"


def _is_rope(usual: Any) -> bool:
    return isinstance(usual, dict) and usual.get("rope_theta") is not None


def _kind(usual: dict[str, Any], given: dict[str, Any]) -> str:
    return str(given.get("rope_type") or usual.get("rope_type") or "default")


def move_original_length(usual: dict[str, Any], settings: dict[str, Any]) -> None:
    """Moves a top-level original length into a scaled rope. `usual` has the family's params."""
    if not _is_rope(rope := usual.get(_PARAM, {})) or rope_keys.ORIGINAL in usual:
        return
    length, given = settings.pop(rope_keys.ORIGINAL, None), settings.get(_PARAM) or {}
    if length is not None and isinstance(given, dict) and _kind(rope, given) in rope_keys.EXTENDING:
        settings[_PARAM] = given | {rope_keys.ORIGINAL: length}


def take_unread_parts(usual: Any, given: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Removes from each rope within a param what its type does not read, by dotted name."""
    if not (isinstance(usual, dict) and isinstance(given, dict)):
        return
    if not _is_rope(usual):
        for key, part in given.items():
            yield from take_unread_parts(usual.get(key), part, f"{name}.{key}")
    elif (kind := _kind(usual, given)) in rope_keys.BY_TYPE:
        needed, optional = rope_keys.BY_TYPE[kind]
        own = (key for key in usual if key == rope_keys.GROWTH or key not in rope_keys.ALL)
        read = {*rope_keys.COMMON, *needed, *optional, *own}
        for key in [key for key, value in given.items() if key not in read and value is not None]:
            yield f"{name}.{key}", given[key]
            if usual.get(key) is None:
                del given[key]
            else:
                given[key] = None  # which takes back the family's
