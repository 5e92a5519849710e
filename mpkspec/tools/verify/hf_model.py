"""Has transformers configure, initialise and load a model, never with a checkpoint's own code."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from mpkspec.errors import InputError, MpkspecError
from mpkspec.schema.spec import Spec

_hf: Any = transformers  # its annotations differ from release to release
_DUMP = "`--dump NAME -o FILE` saves the spec's values, to compare with another reference"
# A text model that has a head only inside a multimodal one gets a tiny tower, which never runs.
_SMALL_TOWER = {
    "vision_config": {"depth": 1, "num_hidden_layers": 1, "deepstack_visual_indexes": []}
    | dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 64),
    **dict.fromkeys(("out_hidden_size", "projector_hidden_size"), 8),
}


@contextmanager
def attempting(what: str) -> Iterator[None]:
    """Keeps transformers quiet, and makes one message of whatever it raises."""
    verbosity, bars = _hf.logging.get_verbosity(), _hf.logging.is_progress_bar_enabled()
    _hf.logging.set_verbosity(_hf.logging.CRITICAL)
    _hf.logging.disable_progress_bar()
    try:
        yield
    except (MpkspecError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise InputError(f"transformers cannot {what}: {reason}") from None
    finally:
        _hf.logging.set_verbosity(verbosity)
        if bars:
            _hf.logging.enable_progress_bar()


def _auto_class(model_type: Any) -> Any:
    """The Auto class that builds a model of this type with a head for text, or None."""
    if not isinstance(model_type, str) or model_type not in _hf.CONFIG_MAPPING:
        return None
    if _hf.CONFIG_MAPPING[model_type] in _hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        return _hf.AutoModelForCausalLM
    if _hf.CONFIG_MAPPING[model_type] in _hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return _hf.AutoModelForImageTextToText
    return None


def _require_known(model_type: Any) -> None:
    if not _auto_class(model_type):
        raise InputError(
            f"transformers {_hf.__version__} has no causal language model of the type "
            f"`{model_type}`, and a checkpoint's own code is never run; {_DUMP}"
        )


def _without_nulls(value: Any) -> Any:
    """Inside a mapping, a spec's null stands for a key that is left out."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def settings_of(spec: Spec) -> dict[str, Any]:
    """The spec's params as transformers spells them. It works out any list of layers left null."""
    settings: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    spellings = {param: key for key, param in spec.config.aliases.items()}
    default = _hf.AutoConfig.for_model(spec.model_type)
    default.allow_global_per_layer_attribute_access = True  # or else `hasattr` may raise
    for name, value in copy.deepcopy(spec.values).items():
        spelling = spellings.get(name, name)
        known = next((key for key in (name, spelling) if hasattr(default, key)), None)
        section, _, part = spelling.rpartition(".")
        if section and not known and value is not None:  # transformers reads it only there
            settings.setdefault(section, {})[part] = value
        elif value is not None or name not in spec.config.per_layer:
            settings[known or name] = _without_nulls(value)
    return settings


def config_from_params(spec: Spec) -> Any:
    if spec.model_type is None:
        raise InputError(
            "there is no checkpoint, and the spec has no `model_type` from which transformers "
            f"could make a model; add one, or give `--weights`, or else {_DUMP}"
        )
    built_as = next(filter(_auto_class, (spec.model_type, *spec.config.wrappers)), spec.model_type)
    _require_known(built_as)
    with attempting(f"make a `{spec.model_type}` config from the spec's params"):
        text = _hf.AutoConfig.for_model(spec.model_type, **(settings := settings_of(spec)))
        if built_as == spec.model_type:
            return text
        tie = {"tie_word_embeddings": bool(settings.get("tie_word_embeddings"))}
        outer = copy.deepcopy(_SMALL_TOWER) | tie
        return _hf.AutoConfig.for_model(built_as, text_config=text, **outer)


def stored_config(folder: Path, settings: dict[str, Any], spec: Spec) -> Any:
    """`settings` are those of the folder's config.json."""
    given = settings.get("model_type")
    is_synonym = given in spec.config.synonyms and not _auto_class(given)
    _require_known(spec.model_type if is_synonym else given)
    with attempting(f"read {folder / 'config.json'}"):
        if is_synonym:
            own = {key: value for key, value in settings.items() if key != "auto_map"}
            return _hf.AutoConfig.for_model(**own | {"model_type": spec.model_type})
        return _hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def keep_layers(config: Any, layers: int, settings: dict[str, Any]) -> None:
    """`settings` are others that change with the number of layers."""
    text = config.get_text_config()
    with attempting(f"keep only {layers} layers"):
        count, text.num_hidden_layers = text.num_hidden_layers, layers
        for name, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == count:  # an entry for each layer
                setattr(text, name, value[:layers])
        text.update(settings)


def _build(config: Any) -> Any:
    return _auto_class(config.model_type).from_config(
        copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
    )


def parameters(config: Any) -> int:
    with attempting(f"build a `{config.model_type}` model"), torch.device("meta"):
        return sum(weight.numel() for weight in _build(config).parameters())


def temper_unscaled_attention(model: Any) -> None:
    """With a scale of 1, wide heads would each see one token, and rounding would decide which."""
    for module in model.modules():
        weight = getattr(getattr(module, "q_norm", None), "weight", None)
        if weight is not None and getattr(module, "scaling", None) == 1:
            weight /= 2 ** (len(weight).bit_length() // 2 - 1)  # near half the root, and exact


def save_initialised(config: Any, seed: int, folder: Path) -> None:
    """The usual small matrices, ones and zeros would hide mistakes, so every weight is redrawn."""
    with attempting(f"initialise a `{config.model_type}` model"), torch.no_grad():
        model, generator = _build(config), torch.Generator().manual_seed(seed)
        saved = model.state_dict()
        buffers = [(name, held) for name, held in model.named_buffers() if name in saved]
        vectors = [(name, held) for name, held in buffers if held.ndim == 1]  # a router's bias, say
        for name, weight in (*model.named_parameters(), *vectors):
            if name.endswith("bias"):
                weight.normal_(0, 0.2, generator=generator)
            elif weight.ndim > 1:
                weight.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
            else:
                weight.uniform_(0.5, 1.5, generator=generator)
        temper_unscaled_attention(model)
        model.save_pretrained(folder)


def save_unquantised(config: Any, folder: Path) -> Any:
    """A copy of the config, for a folder of dequantised weights."""
    config = copy.deepcopy(config)
    for settings in (config, config.get_text_config()):
        vars(settings).pop("quantization_config", None)
    with attempting(f"write a config to {folder}"):
        config.to_json_file(folder / "config.json")
    return config


def reads(config: Any) -> bool:
    """Whether `load` can dequantise such a checkpoint itself."""
    return bool((getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4")


def load(folder: Path, config: Any) -> Any:
    """In float32, with the plain code for attention and experts, whose every step can be seen."""
    options = {}
    if getattr(config, "quantization_config", None):  # only MXFP4 gets this far
        options["quantization_config"] = _hf.Mxfp4Config(dequantize=True)
    with attempting(f"load {folder}"):
        model, loading = _auto_class(config.model_type).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(
            f"{folder} lacks {len(missing):,} of the tensors that transformers needs, "
            f"such as `{missing[0]}`; {_DUMP}"
        )
    return torch.nn.Module.float(model).requires_grad_(False).eval()


def widen(model: Any) -> Any:
    """To float64, in place. The model's own method refuses one that was stored quantised."""
    return torch.nn.Module.double(model)
