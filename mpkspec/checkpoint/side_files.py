"""Files beside a config.json that change what the weights mean: adapters and quantisers' notes."""

import logging
from typing import Any

from mpkspec.checkpoint.repository import ADAPTER_CONFIG, Folder, Repository
from mpkspec.errors import InputError
from mpkspec.files import read_json_object
from mpkspec.schema.config import quantization_config
from mpkspec.schema.config.hf_config import text_config
from mpkspec.schema.validation import describe

# Where quantisers that leave config.json as it was put their settings, and whose each file is.
_QUANTISERS = {
    "hf_quant_config.json": "ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}

log = logging.getLogger("mpkspec")


def _format(quantiser: str, settings: dict[str, Any]) -> str | None:
    """None for a ModelOpt checkpoint that quantises only its KV cache."""
    if isinstance(inner := settings.get("quantization"), dict):
        algorithm = inner.get("quant_algo")
        return f"{quantiser}'s {describe(algorithm)}" if algorithm else None
    method = settings.get("quant_method") or settings.get("quant_algo")
    return describe(method) if method else quantiser


def quantisation_of(repository: Repository | None, config: dict[str, Any]) -> Any:
    """The config's own `quantization_config`, or else what a file beside it amounts to.

    Refuses what cannot be read.
    """
    settings = text_config(config).get(quantization_config.KEY) or (
        repository and _beside(repository)
    )
    quantization_config.refuse_unreadable(settings)
    return settings


def _beside(repository: Repository) -> dict[str, Any] | None:
    for filename, quantiser in _QUANTISERS.items():
        if not (path := repository.find_if_reachable(filename)):
            continue
        inner = (settings := read_json_object(path)).get("quantization")
        if isinstance(inner, dict) and inner.get("quant_algo") in quantization_config.MODELOPT_FP8:
            return inner | {"quant_method": "modelopt"}
        if kind := _format(quantiser, settings):
            raise InputError(
                f"{repository.name} is quantised ({kind} in {filename}); "
                f"{quantization_config.READABLE}"
            )
    return None


def warn_of_adapter(repository: Repository) -> None:
    has_weights = isinstance(repository, Folder) and any(repository.path.glob("adapter_model.*"))
    if has_weights or repository.find_if_reachable(ADAPTER_CONFIG):
        log.warning(
            "%s holds a LoRA or other PEFT adapter, which is not applied; "
            "to apply it, give `--adapter %s`",
            *(repository.name, repository.name),
        )
