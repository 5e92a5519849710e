"""Finds the line of a config.json that each param of its imported spec comes from."""

from collections.abc import Iterator, Mapping

from mpkspec.json_files import KeyPath
from mpkspec.schema.diagnostics import Report, SpecError
from mpkspec.schema.source import Citation, Source
from mpkspec.schema.yaml_tree import Node, parse_yaml


def _spellings(path: KeyPath, aliases: Mapping[str, str]) -> set[KeyPath]:
    """Every config key that the aliases, applied in their order, would turn into `path`."""
    found = {path}
    for old, new in reversed(list(aliases.items())):
        source, target = tuple(old.split(".")), tuple(new.split("."))
        found |= {source + one[len(target) :] for one in found if one[: len(target)] == target}
    return found


def _keys(entries: Mapping[str, Node], above: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
    for key, node in entries.items():
        yield (*above, key), node
        if isinstance(node.value, dict):
            yield from _keys(node.value, (*above, key))


def citations(
    text: str, aliases: Mapping[str, str], origin: str, lines: Mapping[KeyPath, int]
) -> tuple[Citation, ...]:
    """`text` is the spec, `origin` names the config, and `lines` are those of its keys."""
    try:
        params = parse_yaml(Source("", text), Report()).entries("params")
    except SpecError:  # it is past a limit, which loading it will report
        return ()
    found = []
    for path, node in _keys(params):
        if written := [one for one in _spellings(path, aliases) if one in lines]:
            places = (
                f"{'.'.join(k)} on line {lines[k]}" for k in sorted(written, key=lines.__getitem__)
            )
            note = f"imported from {' and '.join(places)} of {origin}"
            found.append(Citation(node.key_span.start, node.span.end, note))
    return tuple(found)
