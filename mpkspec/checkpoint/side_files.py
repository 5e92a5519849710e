"""Files beside a config.json that change what the weights mean: adapters and quantisers' notes."""

import logging
from typing import Any

from mpkspec.checkpoint.repository import ADAPTER_CONFIG, Folder, Repository
from mpkspec.json_files import read_json_object
from mpkspec.schema.config import quantization_config
from mpkspec.schema.config.hf_config import text_config

# Where quantisers that leave config.json as it was put their settings, and whose each file is.
_QUANTISERS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

log = logging.getLogger("mpkspec")


def quantisation_of(repository: Repository | None, config: dict[str, Any]) -> Any:
    """The config's own `quantization_config`, or else what a file beside it amounts to.

    Refuses what cannot be read.
    """
    settings = text_config(config).get(quantization_config.KEY) or (
        repository and _beside(repository)
    )
    quantization_config.scheme_of(settings)
    return settings


def _beside(repository: Repository) -> dict[str, Any] | None:
    for filename, method in _QUANTISERS.items():
        if not (path := repository.find_if_reachable(filename)):
            continue
        if isinstance(inner := (settings := read_json_object(path)).get("quantization"), dict):
            if not inner.get("quant_algo"):  # ModelOpt has quantised only the KV cache
                continue
            settings = inner
        settings = {"quant_method": method} | settings
        quantization_config.scheme_of(settings, filename)
        return settings
    return None


def warn_of_adapter(repository: Repository) -> None:
    has_weights = isinstance(repository, Folder) and any(repository.path.glob("adapter_model.*"))
    if has_weights or repository.find_if_reachable(ADAPTER_CONFIG):
        log.warning(
            "%s holds a LoRA or other PEFT adapter, which is not applied; "
            "to apply it, give `--adapter %s`",
            *(repository.name, repository.name),
        )
