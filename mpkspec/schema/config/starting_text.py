"""Writes a starting spec for a config that no family reads, from the nearest family."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from mpkspec.errors import InputError
from mpkspec.schema.config import config_keys
from mpkspec.schema.config.hf_config import Settings, is_known, read_config, text_config
from mpkspec.schema.config.spec_text import comment_lines, entry_lines, own_params
from mpkspec.schema.document import FORMAT_VERSION
from mpkspec.schema.spec import Spec

_VALUE_CHARACTERS = 160
_ROPE_PARTS = 32  # the most that are tried one by one


def _sorted_out(family: Spec, settings: Settings) -> tuple[Settings, Settings]:
    """The keys that the family can honour, and those that it refuses or does not know."""
    taken: Settings = {}
    left: Settings = {}

    def takes(key: str, value: Any) -> bool:
        try:
            read_config(family, taken | {key: value}, family.param_nodes)
        except InputError:
            return False
        taken[key] = value
        return True

    # Switches come first, since one that is off makes any value of its key acceptable.
    for key in sorted(settings, key=lambda key: not key.startswith("use_")):
        value = settings[key]
        if not is_known(family, key):
            left[key] = value
        elif key == "model_type" or takes(key, value):
            continue
        elif isinstance(value, dict) and "rope" in key and len(value) <= _ROPE_PARTS:
            for part, item in value.items():
                if not takes(key, taken.get(key, {}) | {part: item}):
                    left[f"{key}.{part}"] = item
        else:
            left[key] = value
    return taken, {key: value for key, value in left.items() if value is not None}


def _unread_lines(family: Spec, unread: Settings) -> Iterator[str]:
    for key, value in unread.items():
        shown = json.dumps(value)
        shown = shown if len(shown) <= _VALUE_CHARACTERS else f"{shown[:_VALUE_CHARACTERS]} ..."
        is_refused = is_known(family, key.partition(".")[0])
        refusal = f"  ({family.name} cannot compute this)" if is_refused else ""
        yield from comment_lines(f"{key}: {shown}{refusal}", "  ")


def starting_text(
    family: Spec, config: Mapping[str, Any], origin: str, header: Mapping[str, Any]
) -> str:
    """`origin` names the config. `header` has `checkpoint` and the like."""
    settings = text_config(config)
    settings.pop(config_keys.NESTED, None)
    taken, left = _sorted_out(family, settings)
    reading = read_config(family, taken, family.param_nodes)
    outer = config["model_type"]
    inner = settings["model_type"] if isinstance(settings.get("model_type"), str) else outer
    lines = comment_lines(
        f"A starting point for {origin}. Until you edit it, it computes what {family.name} does. "
        "`mpkspec verify` names the first step that differs from transformers."
    )
    entries = {"version": FORMAT_VERSION, "extends": family.name, "model_type": inner, **header}
    if isinstance(config.get(config_keys.NESTED), dict):
        entries["config"] = {"wrappers": [outer]}
    given = ((key, value) for key, value in entries.items() if value is not None)
    lines += [line for key, value in given for line in entry_lines(key, value, "")]
    lines.append("params:")
    for name, value in own_params(family, reading).items():
        lines += entry_lines(name, value, "  ")
    if unread := left | reading.unknown:
        lines.append("  # Unread keys. Use each as a param, or list it under `config: ignore`:")
        lines += _unread_lines(family, unread)
    return "\n".join(lines) + "\n"
