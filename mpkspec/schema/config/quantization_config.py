"""Reads the `quantization_config` of a config.json, and refuses the kinds that cannot be loaded."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mpkspec.errors import InputError
from mpkspec.schema.config.quantizers import QUANTIZERS, Scheme
from mpkspec.schema.validation import describe

KEY = "quantization_config"
KV_CACHE = "KV cache"

_OTHER_SECTIONS = {"quantization": "by MLX", "compression_config": "by compressed-tensors"}
_UNCONVERTED = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_GROUP = re.compile(r"(?<!\\)\((?:\?:)?(?!\?)([^()]*)\)(?![*+?{])")  # plain, and not repeated
_MOST_SPELT_OUT = 1_000_000  # characters
READABLE = (
    "mpkspec reads bfloat16, float16 and float32 weights, and those in FP8, INT4, MXFP4 or NVFP4 "
    "that docs/formats.md lists"
)


def scheme_of(settings: Any, place: str = KEY) -> Scheme | None:
    """None for a checkpoint that is not quantised. Refuses one that cannot be read."""
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    kind = f"{describe(method)} in {place}"
    if isinstance(settings, dict) and method in tuple(QUANTIZERS):
        problems: list[str] = []
        scheme = QUANTIZERS[str(method)](settings, problems)
        for key in _UNCONVERTED:
            names = settings.get(key) or []
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                problems.append(f"a {key} that is not a list of names")
        if not problems:
            return scheme
        kind += f", with {' and '.join(list(dict.fromkeys(problems))[:4])}"
    raise InputError(f"the checkpoint is quantised ({kind}); {READABLE}")


def also_quantised(settings: Any) -> list[str]:
    """What a checkpoint asks to have quantised besides its weights."""
    if not (scheme := scheme_of(settings)):
        return []
    cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    return ["activations"] * scheme.has_activations + [KV_CACHE] * bool(cache)


def refuse_other_sections(config: Mapping[str, Any]) -> None:
    """Some quantisers write their settings under a key of their own."""
    for key, quantiser in _OTHER_SECTIONS.items():
        if isinstance(config.get(key), dict) and config[key]:
            raise InputError(f"the checkpoint is quantised ({quantiser}, in {key}); {READABLE}")


def _spelt_out(names: list[str]) -> Iterator[str]:
    """transformers reads regular expressions here, so `(q|k)_proj` is `q_proj` and `k_proj`."""
    waiting, characters = names[::-1], 0
    while waiting:
        name = waiting.pop()
        if group := _GROUP.search(name):
            start, choices, end = name[: group.start()], group[1].split("|"), name[group.end() :]
        elif "|" in name and "(" not in name:
            start, choices, end = "", name.split("|"), ""
        else:
            yield name
            continue
        if (characters := characters + len(choices) * len(name)) > _MOST_SPELT_OUT:
            raise InputError(f"{describe(name)} in {KEY} has too many alternatives")
        waiting += [start + choice + end for choice in reversed(choices)]


def unconverted_modules(settings: Mapping[str, Any]) -> list[str]:
    """The names or patterns of the modules that the checkpoint has not quantised."""
    names = [name for key in _UNCONVERTED for name in settings.get(key) or ()]
    names += scheme.unconverted if (scheme := scheme_of(settings)) else ()
    if settings.get("quant_method") == "compressed-tensors":
        # Its names are exact, so one that is listed beside its parts does not stand for the rest.
        owners = {name.rpartition(".")[0] for name in names}
        names = [name for name in names if name not in owners or name.startswith("re:")]
    return [name for name in dict.fromkeys(_spelt_out(names)) if name]
