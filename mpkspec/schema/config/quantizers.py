"""What each quantiser's settings say about how a checkpoint's matrices are stored.

Each reader gives a `Scheme`, and adds to `problems` whatever keeps the checkpoint from being read.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mpkspec.schema.validation import describe

FP8_BLOCK = 128  # the rows, and the columns, that share a scale
_INT4_FORMATS = {32: "int4-g32", 64: "int4-g64", 128: "int4"}
_FP4_GROUPS = {"nvfp4": 16, "mxfp4": 32}
_MODELOPT_FORMATS = {
    "FP8": "fp8",
    "FP8_PB_WO": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-row",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}
_MODELOPT_WEIGHTS_ONLY = "FP8_PB_WO", "W4A16_NVFP4"

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    format: str  # that holds the codes as they are, by its name under `quantize`
    group: int | None = None  # the K that shares a scale of INT4, where that is not a whole row
    zeros_less_one: bool = False  # as GPTQ's first format stores them
    needs_zeros: bool = False  # where they are optional
    has_head: bool = False
    has_activations: bool = False
    unconverted: tuple[str, ...] = ()  # modules, beside those that the settings list


def _other_values(settings: Settings, key: str, what: str, *supported: str) -> Iterator[str]:
    if (value := settings.get(key)) is not None and str(value).lower() not in supported:
        yield f"{describe(value)} {what}"


def _other_blocks(block: Any) -> Iterator[str]:
    if block and block != [FP8_BLOCK, FP8_BLOCK]:
        sides = block if isinstance(block, list) else [block]
        yield f"blocks of {' x '.join(map(describe, sides[:3]))}"


def _int4(bits: Any, group: Any, problems: list[str]) -> Scheme:
    """A group that is longer than any format's is held as several with the same scale."""
    if bits != 4:
        problems.append(f"{describe(bits)}-bit weights")
    if group == -1:
        return Scheme(_INT4_FORMATS[128])
    is_count = type(group) is int and group > 0
    sizes = [size for size in _INT4_FORMATS if is_count and group % size == 0]
    if not sizes:
        problems.append(f"groups of {describe(group)}")
    return Scheme(_INT4_FORMATS[max(sizes, default=128)], group)


def _fp8(settings: Settings, problems: list[str]) -> Scheme:
    problems += _other_blocks(settings.get("weight_block_size"))
    problems += _other_values(settings, "fmt", "numbers", "e4m3", "e4m3fn", "float8_e4m3fn")
    problems += _other_values(settings, "expert_dtype", "experts", "fp8")
    return Scheme("fp8", has_activations=True)


def _mxfp4(settings: Settings, problems: list[str]) -> Scheme:
    """transformers stores only experts so, whatever the settings list."""
    listed = "self_attn" in str(settings.get("modules_to_not_convert"))
    return Scheme("mxfp4", unconverted=() if listed else ("self_attn",))


def _awq(settings: Settings, problems: list[str]) -> Scheme:
    """AutoAWQ's own file has the second of each pair of names."""
    for key in ("version", "format"):
        problems += _other_values(settings, key, "packing", "gemm")
    problems += _other_values(settings, "backend", "packing", "autoawq", "auto")
    if settings.get("zero_point") is False:
        problems.append("no zero points")
    group = settings.get("group_size", settings.get("q_group_size", 128))
    return _int4(settings.get("bits", settings.get("w_bit", 4)), group, problems)


def _skipped_modules(dynamic: Any, problems: list[str]) -> tuple[str, ...]:
    """GPTQModel gives settings by regular expression, and skips the modules of one after `-:`."""
    if not isinstance(dynamic, dict):
        problems.append("a dynamic that is not a mapping")
        return ()
    if any(own for pattern, own in dynamic.items() if not pattern.startswith("-:")):
        problems.append("settings for single modules (dynamic)")
    return tuple(f"re:{pattern[2:]}" for pattern in dynamic if pattern.startswith("-:"))


def _gptq(settings: Settings, problems: list[str]) -> Scheme:
    scheme = _int4(settings.get("bits"), settings.get("group_size", 128), problems)
    if settings.get("desc_act") and scheme.group and not settings.get("static_groups"):
        problems.append("act-order (desc_act)")
    packing = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    packing = "marlin" if settings.get("is_marlin_format") else packing
    if packing not in ("gptq", "gptq_v2"):
        problems.append(f"{describe(packing)} packing")
    problems += _other_values(settings, "pack_dtype", "words", "int32")
    scheme = replace(scheme, unconverted=_skipped_modules(settings.get("dynamic") or {}, problems))
    problems += [f"a {key}" for key in ("adapter", "rotation") if settings.get(key)]
    return replace(scheme, zeros_less_one=packing == "gptq", has_head=bool(settings.get("lm_head")))


def _modelopt(settings: Settings, problems: list[str]) -> Scheme:
    algorithm, group = settings.get("quant_algo"), settings.get("group_size")
    if algorithm not in tuple(_MODELOPT_FORMATS):
        problems.append(f"the quant_algo {describe(algorithm)}")
        return Scheme("fp8")
    if algorithm == "FP8_PB_WO" and group:
        problems += _other_blocks([group, group])
    if (format := _MODELOPT_FORMATS[algorithm]) == "nvfp4" and group not in (None, 16):
        problems.append(f"groups of {describe(group)}")
    return Scheme(format, has_activations=algorithm not in _MODELOPT_WEIGHTS_ONLY)


def _compressed_weights(weights: Settings, problems: list[str]) -> Scheme:
    bits, kind = weights.get("num_bits", 8), weights.get("type", "int")
    group = weights.get("group_size")
    implied = "channel" if group == -1 else "group" if group else "tensor"
    strategy = weights.get("strategy") or implied
    if kind == "float" and not weights.get("symmetric", True):
        problems.append("zero points")
    if weights.get("actorder") not in (None, False, "weight", "static"):
        problems.append("act-order (actorder)")
    match bits, kind, strategy:
        case 8, "float", "tensor" | "block":
            problems += _other_blocks(weights.get("block_structure"))
            return Scheme("fp8")
        case 8, "float", "channel":
            return Scheme("fp8-row")
        case 4, "int", "group" | "channel":
            scheme = _int4(bits, group if strategy == "group" else -1, problems)
            return replace(scheme, needs_zeros=not weights.get("symmetric", True))
        case 4, "float", "tensor_group" | "group":
            format = "mxfp4" if strategy == "group" else "nvfp4"
            if group != _FP4_GROUPS[format]:
                problems.append(f"groups of {describe(group)}")
            return Scheme(format)
        case (8, "float", _) | (4, "int" | "float", _):
            problems.append(f"the strategy {describe(strategy)}")
        case _:
            problems.append(f"{describe(bits)}-bit {describe(kind)} weights")
    return Scheme("fp8")


def _compressed_tensors(settings: Settings, problems: list[str]) -> Scheme:
    listed = settings.get("config_groups")
    groups: list[Any] = list(listed.values()) if isinstance(listed, dict) and listed else [None]
    if not all(isinstance(g, dict) and isinstance(g.get("weights"), dict) for g in groups):
        problems.append("a group that does not describe its weights")
        return Scheme("fp8")
    scheme, *others = (_compressed_weights(group["weights"], problems) for group in groups)
    if any(other != scheme for other in others):
        problems.append("groups in different formats")
    if any(group.get("targets") != ["Linear"] for group in groups):
        problems.append('targets other than "Linear"')  # `quantize` could not say what they spare
    storages = {
        "fp8": ("float-quantized", "naive-quantized"),
        "int4": ("pack-quantized",),
        "nvfp4": ("nvfp4-pack-quantized",),
        "mxfp4": ("mxfp4-pack-quantized",),
    }[scheme.format.partition("-")[0]]
    if not problems:
        problems += _other_values(settings, "format", "storage", *storages)
    if isinstance(sparsity := settings.get("sparsity_config"), dict):
        problems += _other_values(sparsity, "format", "sparsity", "dense")
    if settings.get("transform_config"):
        problems.append("a transform_config")
    activations = any(g.get("input_activations") or g.get("output_activations") for g in groups)
    return replace(scheme, has_activations=activations)


# By `quant_method`.
QUANTIZERS: dict[str, Callable[[Settings, list[str]], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda *_: Scheme("fp8-row", has_activations=True),
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
