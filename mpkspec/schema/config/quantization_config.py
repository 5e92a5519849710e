"""Reads the `quantization_config` of a config.json, and refuses the kinds that cannot be loaded."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mpkspec.errors import InputError
from mpkspec.schema.validation import describe

KEY = "quantization_config"

_OTHER_SECTIONS = {"quantization": "by MLX", "compression_config": "by compressed-tensors"}
_UNCONVERTED = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_GROUP = re.compile(r"(?<!\\)\((?:\?:)?(?!\?)([^()]*)\)(?![*+?{])")  # plain, and not repeated
_MOST_SPELT_OUT = 1_000_000  # characters
_FP8_BLOCK = 128  # the rows, and the columns, that share a scale
READABLE = (
    "mpkspec reads bfloat16, float16, float32 and MXFP4 weights, and FP8 ones in e4m3 with a "
    f"scale for each {_FP8_BLOCK} x {_FP8_BLOCK} block"
)
# A key, what a value of it is called, and the values that can be loaded.
_FP8_SETTINGS = (
    ("fmt", "numbers", ("e4m3", "e4m3fn", "float8_e4m3fn")),
    ("activation_scheme", "activation scales", ("dynamic",)),
    ("expert_dtype", "experts", ("fp8",)),
)


def _other_flavours(settings: Mapping[str, Any]) -> Iterator[str]:
    if not (block := settings.get("weight_block_size")):
        yield "per-tensor scales, as it has no weight_block_size"
    elif block != [_FP8_BLOCK, _FP8_BLOCK]:
        sides = block if isinstance(block, list) else [block]
        yield f"blocks of {' x '.join(map(describe, sides[:3]))}"
    for key, what, supported in _FP8_SETTINGS:
        if (value := settings.get(key)) is not None and str(value).lower() not in supported:
            yield f"{describe(value)} {what}"
    for key in _UNCONVERTED:
        names = settings.get(key) or []
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            yield f"a {key} that is not a list of names"


def refuse_other_sections(config: Mapping[str, Any]) -> None:
    """Some quantisers write their settings under a key of their own."""
    for key, quantiser in _OTHER_SECTIONS.items():
        if isinstance(config.get(key), dict) and config[key]:
            raise InputError(f"the checkpoint is quantised ({quantiser}, in {key}); {READABLE}")


def refuse_unreadable(settings: Any) -> None:
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if not settings or method == "mxfp4":
        return
    kind = f"{describe(method)} in {KEY}"
    if method == "fp8" and isinstance(settings, dict):
        if not (flavours := list(_other_flavours(settings))):
            return
        kind += f", with {' and '.join(flavours)}"
    raise InputError(f"the checkpoint is quantised ({kind}); {READABLE}")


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


def unconverted_modules(settings: Any) -> list[str] | None:
    """Those that an FP8 checkpoint left as they were, or None for any other checkpoint."""
    refuse_unreadable(settings)
    if not isinstance(settings, dict) or settings.get("quant_method") != "fp8":
        return None
    names = [name for key in _UNCONVERTED for name in settings.get(key) or ()]
    return [name for name in dict.fromkeys(_spelt_out(names)) if name]
