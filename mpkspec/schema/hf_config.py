"""Reads a Hugging Face config.json through a family's `config:` rules."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mpkspec.errors import InputError
from mpkspec.schema.diagnostics import SpecError
from mpkspec.schema.evaluate import Scope
from mpkspec.schema.params import default_of, literal
from mpkspec.schema.spec import CONTEXT_PARAM, Spec
from mpkspec.schema.validation import describe


def _merged(old: Any, new: Any) -> Any:
    """Mappings merge key by key, and null changes nothing."""
    if not isinstance(new, dict):
        return old if new is None else new
    old = old if isinstance(old, dict) else {}
    return old | {key: _merged(old.get(key), v) for key, v in new.items() if v is not None}


def _nested(dotted: str, value: Any) -> Any:
    for part in reversed(dotted.split(".")):
        value = {part: value}
    return value


def _owner(config: dict[str, Any], dotted: str) -> tuple[dict[str, Any], str]:
    """The mapping that holds a dotted key, or else an empty one, and the key's last part."""
    *path, key = dotted.split(".")
    for part in path:
        config = config[part] if isinstance(config.get(part), dict) else {}
    return config, key


def _take(config: dict[str, Any], dotted: str) -> Any:
    owner, key = _owner(config, dotted)
    return owner.pop(key, None)


def _in_spec_terms(spec: Spec, config: Mapping[str, Any]) -> dict[str, Any]:
    """Without ignored keys and nulls, and with aliases followed."""
    left = copy.deepcopy(dict(config))
    for key in spec.config.ignore:
        _take(left, key)
    # Longer names go first, so that `a.b` is taken out of `a` before `a` itself moves.
    aliases = sorted(spec.config.aliases.items(), key=lambda alias: -alias[0].count("."))
    moved = [(target, _take(left, source)) for source, target in aliases]
    settings: dict[str, Any] = _merged({}, left)
    for target, value in moved:
        if value is not None:
            settings = _merged(settings, _nested(target, value))
    return settings


def foreign_type(spec: Spec, config: Mapping[str, Any]) -> str:
    """The start of a refusal where the checkpoint is of another family, and else nothing."""
    theirs = config.get("model_type")
    if not spec.model_type or theirs in (None, spec.model_type):
        return ""
    return f"model_type is {describe(theirs)} in the checkpoint, not {describe(spec.model_type)}: "


def _unsupported(spec: Spec, settings: dict[str, Any]) -> Iterator[str]:
    for dotted, supported in spec.config.require.items():
        owner, key = _owner(settings, dotted)
        choices = supported if isinstance(supported, list) else [supported]
        switched_off = owner.get(f"use_{key}") is False
        if not switched_off and owner.get(key) not in (None, supported, *choices):
            yield (
                f"the checkpoint's config has {dotted} = {describe(owner[key])}, "
                f"but {spec.name} supports only {' or '.join(map(describe, choices))}"
            )


def params_from_config(spec: Spec, config: Mapping[str, Any]) -> dict[str, Any]:
    """The params that `config` sets. Refuses a config that the spec cannot compute."""
    if quantised := config.get("quantization_config"):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else quantised
        raise InputError(
            f"the checkpoint is quantised ({describe(method)}); "
            "mpkspec reads bfloat16, float16 and float32 weights"
        )
    settings = _in_spec_terms(spec, config)
    if causes := list(_unsupported(spec, settings)):
        raise InputError(foreign_type(spec, config) + "; ".join(causes))
    return {name: value for name, value in settings.items() if name in spec.params}


def _with_defaults(spec: Spec, given: dict[str, Any]) -> dict[str, Any]:
    """What a config leaves out has the family's value."""
    defaults = {name: n for name, n in spec.defaults.items() if name not in spec.config.ignore}
    literals = {name: literal(node) for name, node in defaults.items() if not default_of(node)}
    params: dict[str, Any] = _merged(literals, given)
    for name, node in defaults.items():
        if name not in params and (expression := default_of(node)):
            with suppress(SpecError):  # from a value that is itself a disagreement
                params[name] = Scope(spec.values | params, {}, {}).evaluate(expression)
    return params


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in theirs.items():
            yield from _differences(f"{name}.{key}", ours.get(key), value)
    elif ours != theirs:
        yield name, ours, theirs


def _notice(name: str, ours: Any, theirs: Any) -> str:
    return f"{name} is {describe(ours)} in the spec and {describe(theirs)} in the checkpoint"


def disagreements(spec: Spec, config: Mapping[str, Any]) -> list[str]:
    """Where a checkpoint's config and the spec would compute different things."""
    given = params_from_config(spec, config)
    found = []
    if foreign_type(spec, config):
        found.append(_notice("model_type", spec.model_type, config["model_type"]))
    for param, value in (_with_defaults(spec, given) if config else {}).items():
        for name, ours, theirs in _differences(param, spec.params[param].value, value):
            if name != CONTEXT_PARAM and not (ours is None and name in spec.config.require):
                owner, key = _owner(given, name)
                found.append(_notice(name, ours, theirs) + ("" if key in owner else ", by default"))
    return found
