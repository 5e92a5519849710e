"""Finds the family that reads a config.json."""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mpkspec.errors import InputError
from mpkspec.files import shipped
from mpkspec.schema.config import config_keys
from mpkspec.schema.config.hf_config import (
    Reading,
    architectures,
    foreign_type,
    is_known,
    refuse_oversized,
    text_config,
)
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.spec import Spec, load_spec
from mpkspec.schema.validation import describe

GUIDE = "docs/tutorial.md"


def family_files() -> dict[str, Path]:
    """By model_type."""
    return {path.stem: path for path in sorted((shipped("specs") / "families").glob("*.yaml"))}


def load_family(reference: str | Path) -> Spec:
    report = Report()
    family = load_spec(reference, (), report)
    report.raise_any()
    return family


def _likeness(family: Spec, config: Mapping[str, Any]) -> float:
    """Rises with the keys in use that it knows and a like name; falls with its other params."""
    settings = text_config(config)
    name = str(settings.get("model_type") or config.get("model_type"))[:100]
    known = sum(is_known(family, key) for key, value in settings.items() if value)
    unasked = sum(param not in settings for param in family.params)
    return known - unasked / 10 + 3 * difflib.SequenceMatcher(None, name, family.name).ratio() ** 2


def _is_another_network(config: Mapping[str, Any], model_type: str) -> bool:
    """As a drafter for speculation is, which borrows the model_type of the model that it serves."""
    base_model = f"{model_type.replace('_', '')}model"
    return bool(names := architectures(config)) and not any(
        name.endswith(config_keys.GENERATING_HEADS) or name.lower() == base_model for name in names
    )


def unread_by_transformers(family: Spec, config: Mapping[str, Any], reading: Reading) -> list[str]:
    """Of the keys that `family` does not account for, those that are certain to have no effect.

    A shipped family accounts for all that transformers reads for its model_type. Of any other
    model_type nothing is known.
    """
    path = family_files().get(family.model_type or "")
    if path is None or not reading.unknown or foreign_type(family, config):
        return []
    if _is_another_network(config, path.stem):
        return []
    shipped_family, values = load_family(path), reading.values
    read = {*config_keys.READ_FOR_ANY_FAMILY, *family.params}
    with suppress(KeyError, TypeError, ArithmeticError):
        if reading.unknown["head_dim"] == values["hidden_size"] / values["num_attention_heads"]:
            read -= {"head_dim"} - family.params.keys()  # it only repeats what the sizes imply
    return [key for key in reading.unknown if key not in read and not is_known(shipped_family, key)]


def fixed_in_transformers(family: Spec, config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's keys that would change a shipped family's param, and nothing in transformers."""
    model_type = family.model_type or ""
    if family.sources[0].path != family_files().get(model_type) or foreign_type(family, config):
        return {}
    settings = text_config(config)
    return {
        key: settings[key]
        for key, patterns in config_keys.FIXED_PARAMS.items()
        if key in settings and key in family.params
        if any(fnmatchcase(model_type, pattern) for pattern in patterns)
    }


def family_for(config: Mapping[str, Any]) -> Spec:
    refuse_oversized(config)
    model_type, files = config.get("model_type"), family_files()
    if isinstance(model_type, str) and model_type in files:
        return load_family(files[model_type])
    families = [load_family(path) for path in files.values()]
    for family in families:
        if model_type in family.config.wrappers:
            return family
    nearest = max(families, key=lambda family: _likeness(family, config))
    cause = f"no family reads the model_type {describe(model_type)}"
    if model_type is None:
        cause = "the config has no model_type"
    names = architectures(config)
    if names and not any(name.endswith(config_keys.GENERATING_HEADS) for name in names):
        cause += f", and {describe(names[0])} is not a causal language model"
    lacking = [key for key in text_config(config) if not is_known(nearest, key)]
    shown = ", ".join(lacking[:8]) + (", ..." if len(lacking) > 8 else "")
    raise InputError(
        f"{cause}\n  The nearest family is {nearest.name}"
        + (f", which does not know {shown}" if lacking else "")
        + f"\n  {GUIDE} shows how to write one, for `mpkspec import --family PATH`"
    )
