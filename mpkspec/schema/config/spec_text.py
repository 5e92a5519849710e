"""Writes the spec that a config.json stands for."""

import difflib
import glob
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mpkspec.errors import InputError
from mpkspec.json_files import KeyPath, key_lines
from mpkspec.schema.config import config_keys, rope_keys
from mpkspec.schema.config.config_lines import citations
from mpkspec.schema.config.families import GUIDE, fixed_in_transformers, unread_by_transformers
from mpkspec.schema.config.hf_config import (
    Reading,
    Settings,
    foreign_type,
    is_ignored,
    owner_of,
    read_config,
    text_config,
    values_with,
)
from mpkspec.schema.document import FORMAT_VERSION
from mpkspec.schema.source import Citation
from mpkspec.schema.spec import Spec
from mpkspec.schema.validation import describe

_COLUMNS = 100
_NOT_TEXT = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")  # in YAML 1.1 or 1.2


@dataclass(frozen=True)
class SpecText:
    text: str
    notices: list[str]
    citations: tuple[Citation, ...]


def _flow(value: Any) -> str:
    """YAML on one line. Text that could be read as anything else is quoted."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    is_word = isinstance(value, str) and re.fullmatch(r"(\.*/|[A-Za-z])[\w./-]*", value, re.ASCII)
    return str(value) if is_word and value.lower() not in _NOT_TEXT else json.dumps(value)


def entry_lines(key: str, value: Any, indent: str) -> Iterator[str]:
    start = f"{indent}{_flow(key)}:"
    if len(line := f"{start} {_flow(value)}") <= _COLUMNS or not isinstance(value, dict | list):
        yield line
    elif isinstance(value, dict):
        yield start
        for inner, item in value.items():
            yield from entry_lines(inner, item, f"{indent}  ")
    else:
        line = f"{start} ["
        for item in map(_flow, value):
            if len(line) + len(item) >= _COLUMNS:
                yield line.rstrip()
                line = f"{indent}  "
            line += f"{item}, "
        yield f"{line.removesuffix(', ')}]"


def comment_lines(text: str, indent: str = "") -> list[str]:
    plain = text.encode("unicode_escape").decode()
    lines = textwrap.wrap(plain, _COLUMNS - 2 - len(indent), break_on_hyphens=False)
    return [f"{indent}# {line}" for line in lines]


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _changed(usual: Any, value: Any) -> Any:
    """Of a mapping, only the parts that differ: the family's in its order, then the rest sorted."""
    if not (isinstance(usual, dict) and isinstance(value, dict)):
        return value
    keys = [key for key in dict.fromkeys([*usual, *sorted(value)]) if key in value]
    return {k: _changed(usual.get(k), value[k]) for k in keys if not _same(usual.get(k), value[k])}


def own_params(family: Spec, reading: Reading) -> Settings:
    """The params that the spec must set, since the family would give them other values."""
    nodes, own = family.param_nodes, {}
    for name, value in reading.given.items():
        others = {other: v for other, v in reading.given.items() if other != name}
        usual = values_with(family, nodes, others).get(name)
        if not _same(usual, reading.values.get(name, value)):
            own[name] = _changed(usual, value)
    return own


def _listed(settings: Settings, lines: Mapping[KeyPath, int]) -> str:
    places = {key: f" on line {lines[key,]}" for key in settings if (key,) in lines}
    return ", ".join(f"{key} = {describe(v)}{places.get(key, '')}" for key, v in settings.items())


def _hint(keys: Iterable[str], known: Iterable[str]) -> str:
    """For a key that is nearly one of the `known` ones at the top of a config."""
    plain = [name for name in known if "." not in name]
    near = (name for key in keys for name in difflib.get_close_matches(key, plain, 1, 0.9))
    return next((f"; did you mean `{name}`?" for name in near), "")


def _refuse_unknown(
    family: Spec, unknown: Settings, origin: str, lines: Mapping[KeyPath, int]
) -> None:
    """A key that is false switches off something that the family does not do anyway."""
    if keys := [key for key, value in unknown.items() if value is not False]:
        shown = _listed({key: unknown[key] for key in keys}, lines)
        verb = "read in any step" if family.params.keys() & keys else "know"
        hint = _hint(keys[:1], {*family.params, *family.config.aliases} - unknown.keys())
        raise InputError(
            f"{origin} has {shown}, which the family {family.name} does not {verb}{hint}\n"
            "  For a key that has no effect, use `mpkspec import --ignore KEY`\n"
            f"  For one that has, {GUIDE} shows how to extend the family"
        )


def _keys_in_use(family: Spec) -> Iterator[str]:
    """Config keys, some of them dotted, that set a param which a step reads or that are checked."""
    rules, idle = family.config, family.idle_params({})
    yield from (*rules.require, *config_keys.REQUIRED, "quantization_config")
    if rules.wrappers:
        yield config_keys.NESTED
    for key, target in ({name: name for name in family.params} | rules.aliases).items():
        if target.partition(".")[0] not in idle:
            owner, part = owner_of(family.values, target)
            yield from _with_parts(key, owner.get(part))


def _with_parts(key: str, value: Any) -> Iterator[str]:
    yield key
    if isinstance(value, dict):
        for part in (*value, *((*rope_keys.ALL, "type") if "rope_theta" in value else ())):
            yield from _with_parts(f"{key}.{part}", value.get(part))


def _ignoring(family: Spec, patterns: Sequence[str]) -> Spec:
    """Refuses to ignore a key that is known to have an effect."""
    idle = family.idle_params({})
    in_use = [
        key for key in _keys_in_use(family) if key not in idle and not is_ignored(family, key)
    ]
    for pattern in patterns:
        if key := next((key for key in in_use if fnmatchcase(key, pattern)), None):
            raise InputError(
                f"`--ignore {pattern}` would drop {key}, which has an effect in {family.name}\n"
                "  To compute something else, import without it and edit the spec"
            )
    return _without_keys(family, patterns)


def _without_keys(family: Spec, patterns: Sequence[str]) -> Spec:
    rules = family.config.model_copy(update={"ignore": [*family.config.ignore, *patterns]})
    claimed = (key for key in family.claimed if not any(fnmatchcase(key, p) for p in patterns))
    return replace(family, config=rules, claimed=frozenset(claimed))


def spec_text(
    family: Spec,
    config: Mapping[str, Any],
    origin: str,
    header: Mapping[str, Any],
    ignore: Sequence[str] = (),
    file: Path | None = None,
) -> SpecText:
    """`origin` names the config, and `file` holds it. `header` has `extends` and the like."""
    fixed = fixed_in_transformers(family, config)
    family = _ignoring(_without_keys(family, list(fixed)), ignore)
    reading = read_config(family, config, family.param_nodes)
    overruled = {key: value for key, value in fixed.items() if value != reading.values.get(key)}
    in_config = key_lines(file, config_keys.NESTED) if file and file.is_file() else {}
    unread = unread_by_transformers(family, config, reading)
    skipped = {key: reading.unknown[key] for key in unread} | overruled
    unknown = {key: value for key, value in reading.unknown.items() if key not in skipped}
    _refuse_unknown(family, unknown, origin, in_config)
    notices = list(reading.notices)
    if foreign := foreign_type(family, config):
        notices.append(f"{foreign}reading it as {family.name} all the same")
    if skipped:
        shown = _listed(skipped, in_config)
        hint = _hint(skipped, {*family.params, *family.config.aliases} - text_config(config).keys())
        notices.append(
            f"skipping the config's {shown}, which transformers does not read for "
            f"{family.model_type}{hint}"
        )
    if unknown:
        notices.append(f"taking {', '.join(unknown)} to be off: unknown, but false")
    lines = comment_lines(f"Imported from {origin}.")
    lines += comment_lines("`mpkspec check --resolved` shows the params that the family adds.")
    lines += [line for notice in notices for line in comment_lines(f"Note: {notice}.")]
    lines.append(f"version: {FORMAT_VERSION}")
    given = ((key, value) for key, value in header.items() if value is not None)
    lines += [line for key, value in given for line in entry_lines(key, value, "")]
    if not header.get("checkpoint"):
        lines.append("# checkpoint: a folder or a Hub id. Without one, the weights are random.")
    if params := own_params(family, reading):
        lines.append("params:  # where they differ from the family's")
        lines += [line for name, value in params.items() for line in entry_lines(name, value, "  ")]
    if ignored := [*ignore, *map(glob.escape, reading.unknown), *overruled]:
        lines += ["config:  # keys that are taken to have no effect"]
        lines += entry_lines("ignore", ignored, "  ")
    text = "\n".join(lines) + "\n"
    return SpecText(text, notices, citations(text, family.config.aliases, origin, in_config))
