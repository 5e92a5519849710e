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
    f"scale for each matrix or for each {_FP8_BLOCK} x {_FP8_BLOCK} block"
)
MODELOPT_FP8 = ("FP8", "FP8_PB_WO")  # with a scale for each matrix, and for each block

Settings = Mapping[str, Any]


def _other_values(settings: Settings, key: str, what: str, *supported: str) -> Iterator[str]:
    if (value := settings.get(key)) is not None and str(value).lower() not in supported:
        yield f"{describe(value)} {what}"


def _other_blocks(block: Any) -> Iterator[str]:
    if block and block != [_FP8_BLOCK, _FP8_BLOCK]:
        sides = block if isinstance(block, list) else [block]
        yield f"blocks of {' x '.join(map(describe, sides[:3]))}"


def _unreadable_in_fp8(settings: Settings) -> Iterator[str]:
    yield from _other_blocks(settings.get("weight_block_size"))
    yield from _other_values(settings, "fmt", "numbers", "e4m3", "e4m3fn", "float8_e4m3fn")
    yield from _other_values(settings, "expert_dtype", "experts", "fp8")


def _unreadable_in_modelopt(settings: Settings) -> Iterator[str]:
    if (algorithm := settings.get("quant_algo")) not in MODELOPT_FP8:
        yield f"the quant_algo {describe(algorithm)}"
    elif algorithm == MODELOPT_FP8[1] and (side := settings.get("group_size")):
        yield from _other_blocks([side, side])


def _unreadable_in_group(group: Any) -> Iterator[str]:
    if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
        yield "a group that does not describe its weights"
        return
    bits, kind = weights.get("num_bits", 8), weights.get("type", "int")
    if (bits, kind) != (8, "float"):
        yield f"{describe(bits)}-bit {describe(kind)} weights"
        return
    if (strategy := weights.get("strategy")) == "channel":
        yield 'a scale for each row (the strategy "channel")'
    elif strategy not in ("tensor", "block") and (strategy or weights.get("group_size")):
        yield f"the strategy {describe(strategy or 'group')}"
    yield from _other_blocks(weights.get("block_structure"))
    if not weights.get("symmetric", True):
        yield "zero points"
    if group.get("targets") != ["Linear"]:
        yield 'targets other than "Linear"'  # `quantize` could not say what they leave out


def _unreadable_in_compressed_tensors(settings: Settings) -> Iterator[str]:
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) and groups else [None]:
        yield from _unreadable_in_group(group)
    yield from _other_values(settings, "format", "storage", "float-quantized", "naive-quantized")
    if isinstance(sparsity := settings.get("sparsity_config"), dict):
        yield from _other_values(sparsity, "format", "sparsity", "dense")
    if settings.get("transform_config"):
        yield "a transform_config"


# By `quant_method`: names whatever keeps such a checkpoint from being read as FP8.
_FP8_METHODS = {
    "fp8": _unreadable_in_fp8,
    "compressed-tensors": _unreadable_in_compressed_tensors,
    "modelopt": _unreadable_in_modelopt,
}


def _may_be_fp8(settings: Any) -> bool:
    return isinstance(settings, dict) and settings.get("quant_method") in tuple(_FP8_METHODS)


def _other_flavours(settings: Settings) -> Iterator[str]:
    yield from _FP8_METHODS[settings["quant_method"]](settings)
    for key in _UNCONVERTED:
        names = settings.get(key) or []
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            yield f"a {key} that is not a list of names"


def also_quantised(settings: Any) -> list[str]:
    """What a readable FP8 checkpoint asks to have quantised besides its weights."""
    if not _may_be_fp8(settings):
        return []
    if (method := settings["quant_method"]) == "compressed-tensors":
        groups = settings["config_groups"].values()
        activations = any(g.get("input_activations") or g.get("output_activations") for g in groups)
    else:
        activations = method == "fp8" or settings.get("quant_algo") == MODELOPT_FP8[0]
    cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    return ["activations"] * activations + ["KV cache"] * bool(cache)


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
    if _may_be_fp8(settings):
        if not (flavours := list(dict.fromkeys(_other_flavours(settings)))):
            return
        kind += f", with {' and '.join(flavours[:4])}"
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
    if not _may_be_fp8(settings):
        return None
    names = [name for key in _UNCONVERTED for name in settings.get(key) or ()]
    return [name for name in dict.fromkeys(_spelt_out(names)) if name]
