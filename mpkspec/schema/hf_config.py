"""Reads a Hugging Face config.json through a family's `config:` rules."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from mpkspec.errors import InputError
from mpkspec.schema.spec import CONTEXT_PARAM, Spec
from mpkspec.schema.validation import describe


def _place(params: dict[str, Any], dotted: str, value: Any) -> None:
    name, _, rest = dotted.partition(".")
    if rest or isinstance(value, dict):
        if not isinstance(params.get(name), dict):
            params[name] = {}
        for key, item in ({rest: value} if rest else value).items():
            _place(params[name], key, item)
    else:
        params[name] = value


def _take(config: dict[str, Any], dotted: str) -> Any:
    name, _, rest = dotted.partition(".")
    if not rest:
        return config.pop(name, None)
    return _take(config[name], rest) if isinstance(config.get(name), dict) else None


def params_from_config(spec: Spec, config: Mapping[str, Any]) -> dict[str, Any]:
    """The params that `config` sets. Refuses a config that the spec cannot compute."""
    if quantised := config.get("quantization_config"):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else quantised
        raise InputError(
            f"the checkpoint is quantised ({describe(method)}); "
            "mpkspec reads bfloat16, float16 and float32 weights"
        )
    for key, supported in spec.config.require.items():
        if config.get(key) not in (None, supported):
            raise InputError(
                f"the checkpoint's config has {key} = {describe(config[key])}, "
                f"but {spec.name} supports only {describe(supported)}"
            )
    left = copy.deepcopy({k: v for k, v in config.items() if k not in spec.config.ignore})
    # Longer names go first, so that `a.b` is taken out of `a` before `a` itself moves.
    aliases = sorted(spec.config.aliases.items(), key=lambda alias: -alias[0].count("."))
    moved = [(target, _take(left, source)) for source, target in aliases]
    params: dict[str, Any] = {}
    for target, value in [*left.items(), *moved]:
        if value is not None and target.partition(".")[0] in spec.params:
            _place(params, target, value)
    return params


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in theirs.items():
            if value is not None:
                yield from _differences(f"{name}.{key}", ours.get(key), value)
    elif ours != theirs:
        yield f"{name} is {describe(ours)} in the spec and {describe(theirs)} in the checkpoint"


def disagreements(spec: Spec, config: Mapping[str, Any]) -> list[str]:
    """Where a checkpoint's config and the spec would compute different things."""
    found: list[str] = []
    if spec.model_type and config.get("model_type"):
        found += _differences("model_type", spec.model_type, config["model_type"])
    for name, value in params_from_config(spec, config).items():
        if name != CONTEXT_PARAM:
            found += _differences(name, spec.params[name].value, value)
    return found
