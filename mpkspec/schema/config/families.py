"""Finds the family that reads a config.json."""

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mpkspec.errors import InputError
from mpkspec.files import shipped
from mpkspec.schema.chain import shipped_drafters
from mpkspec.schema.config import config_keys
from mpkspec.schema.config.hf_config import (
    Reading,
    architectures,
    foreign_type,
    is_known,
    refuse_missing_ops,
    refuse_oversized,
    text_config,
)
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.spec import Spec, load_spec
from mpkspec.schema.validation import describe

GUIDE = "docs/tutorial.md"


class NoFamilyError(InputError):
    """No family reads this language model. `nearest` is the best one to start a spec from."""

    def __init__(self, cause: str, nearest: Spec) -> None:
        super().__init__(
            f"{cause}\n  `mpkspec import` writes a starting spec, and {GUIDE} shows how to go on"
        )
        self.cause, self.nearest = cause, nearest


def family_files() -> dict[str, Path]:
    """By model_type."""
    return {path.stem: path for path in sorted((shipped("specs") / "families").glob("*.yaml"))}


def load_family(reference: str | Path) -> Spec:
    report = Report()
    family = load_spec(reference, (), report)
    report.raise_any()
    return family


def _likeness(family: Spec, config: Mapping[str, Any]) -> float:
    """Rewards shared keys and a like name, and penalises params that the config lacks."""
    settings = text_config(config)
    name = str(settings.get("model_type") or config.get("model_type"))[:100]
    known = sum(is_known(family, key) for key, value in settings.items() if value)
    aliases = family.config.aliases
    given = {*settings, *(aliases[key].partition(".")[0] for key in settings if key in aliases)}
    in_use = (param for param, value in family.values.items() if value)
    unasked = sum(param not in given and param not in family.computed for param in in_use)
    shared = max(n for n in range(len(family.name) + 1) if name.startswith(family.name[:n]))
    like_name = 3 * shared / len(family.name) * (shared >= 3) + 100 * (name == family.name)
    is_nested_alike = bool(family.config.wrappers) == (config_keys.NESTED in config)
    return known + like_name + is_nested_alike / 2 - unasked / 3 - len(family.sources) / 4


def _is_another_network(config: Mapping[str, Any], model_type: str) -> bool:
    """Whether the config only borrows this model_type, as a drafter borrows its target's."""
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
        if key in settings and key in family.params and key not in family.config.require
        if any(fnmatchcase(model_type, pattern) for pattern in patterns)
    }


def family_for(config: Mapping[str, Any]) -> Spec:
    refuse_oversized(config)
    if _is_another_network(config, str(config.get("model_type"))):
        for drafter in map(load_family, shipped_drafters().values()):
            own = drafter.config.architectures[-1:]  # the rest are of the files that it extends
            if not drafter.checkpoint and set(own) & set(architectures(config)):
                return drafter
    model_type, files = config.get("model_type"), family_files()
    if isinstance(model_type, str) and model_type in files:
        return load_family(files[model_type])
    inner = text_config(config).get("model_type")  # one wrapper may hold models of several types
    families = []
    for name in sorted(files, key=lambda name: (name != inner, name != f"{model_type}_text")):
        families.append(family := load_family(files[name]))
        # transformers builds a wrapper's own `_text` model whatever type the config names.
        is_held = inner in (None, model_type, *family.model_types) or name == f"{model_type}_text"
        if model_type in family.model_types or (model_type in family.config.wrappers and is_held):
            return family
    refuse_missing_ops(text_config(config))
    nearest = max(families, key=lambda family: _likeness(family, config))
    cause = f"no family reads the model_type {describe(model_type)}"
    if model_type is None:
        cause = "the config has no model_type"
    names = architectures(config)
    generates = not names or any(name.endswith(config_keys.GENERATING_HEADS) for name in names)
    if not generates:
        cause += f", and {describe(names[0])} is not a causal language model"
    lacking = [key for key in text_config(config) if not is_known(nearest, key)]
    shown = ", ".join(lacking[:8]) + (", ..." if len(lacking) > 8 else "")
    cause += f"\n  The nearest family is {nearest.name}"
    cause += f", which does not know {shown}" if lacking else ""
    if generates and isinstance(model_type, str):
        raise NoFamilyError(cause, nearest)
    raise InputError(
        f"{cause}\n  {GUIDE} shows how to write one, for `mpkspec import --family PATH`"
    )
