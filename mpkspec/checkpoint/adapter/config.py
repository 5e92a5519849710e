"""Reads an adapter_config.json, and refuses the adapters that are more than a plain LoRA."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mpkspec.errors import InputError
from mpkspec.schema.validation import describe

_READ = (
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "init_lora_weights"),
    *("rank_pattern", "alpha_pattern", "target_parameters", "peft_version"),
)
# These steer training, or choose modules, which the saved tensors show. So does the spec for
# `fan_in_fan_out`, which peft itself overrules for each module.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "modules_to_tie", "target_modules_to_tie", "ensure_weight_tying"),
    *("lora_dropout", "lora_bias", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
}
# Others, such as PiSSA and LoftQ, also rewrite the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MOST_PATTERNS = 4096
_MOST_REPEATS, _MOST_CHOICES = 3, 8  # in one pattern, which bounds its backtracking

Patterns = tuple[tuple[re.Pattern[str], float], ...]
Rank = Annotated[int, Field(gt=0, lt=2**31)]
Alpha = Annotated[float, Field(gt=-(2**63), lt=2**63)]


class _Settings(BaseModel):
    """With peft's names and defaults. A description is the error message for a wrong value."""

    model_config = ConfigDict(strict=True)

    r: Rank = Field(default=8, description="is not a rank")
    lora_alpha: Alpha = Field(default=8, description="is not a finite number")
    rank_pattern: dict[str, Rank] = Field(default={}, description="must map patterns to ranks")
    alpha_pattern: dict[str, Alpha] = Field(default={}, description="must map patterns to numbers")
    target_parameters: list[str] = Field(default=[], description="is not a list of names")


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    is_rank_stabilised: bool
    ranks: Patterns
    alphas: Patterns
    parameters: tuple[str, ...]  # the ends of the names of bare parameters that are adapted
    peft_version: tuple[int, ...]  # empty where the file does not say

    def rank_of(self, target: str) -> int:
        return int(next((rank for key, rank in self.ranks if key.match(target)), self.rank))

    def scale_of(self, target: str) -> float:
        alpha = next((alpha for key, alpha in self.alphas if key.match(target)), self.alpha)
        rank = self.rank_of(target)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for end in self.parameters)


def _unsupported(settings: Mapping[str, Any]) -> Iterator[str]:
    if (kind := settings.get("peft_type")) != "LORA":
        yield f"the peft_type {describe(kind)}"
        return
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        yield f"the task_type {describe(task)}"
    if (start := settings.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
        yield f"init_lora_weights = {describe(start)}, which changes the base model too"
    for key, value in settings.items():
        if value and key not in (*_READ, *_WITHOUT_EFFECT):
            yield f"{_VARIANTS[key]} ({key})" if key in _VARIANTS else f"the key {describe(key)}"


def _validated(settings: Mapping[str, Any]) -> _Settings:
    # peft writes null for a mapping or a list that is empty.
    given = {key: value for key, value in settings.items() if value or key in ("r", "lora_alpha")}
    try:
        return _Settings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        problem = _Settings.model_fields[key].description
        raise InputError(f"`{key}` {problem}; it has {describe(first['input'])}") from None


def _compiled(pattern: str, key: str) -> re.Pattern[str]:
    """As in peft, it is a regular expression for the last parts of a name."""
    repeats, choices = (sum(map(pattern.count, signs)) for signs in ("*+{", "(?"))
    if re.search(r"\)[*+{]", pattern) or repeats > _MOST_REPEATS or choices > _MOST_CHOICES:
        raise InputError(
            f"{describe(pattern)} in `{key}` could take too long to match; the limit is "
            f"{_MOST_REPEATS} repeats, none of a group, and {_MOST_CHOICES} groups or options"
        )
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError) as error:
        raise InputError(f"{describe(pattern)} in `{key}` is not valid: {error}") from None


def _patterns(given: Mapping[str, float], key: str) -> Patterns:
    if len(given) > _MOST_PATTERNS:
        raise InputError(f"`{key}` must map at most {_MOST_PATTERNS:,} patterns to numbers")
    return tuple((_compiled(pattern, key), value) for pattern, value in given.items())


def read_config(settings: Mapping[str, Any]) -> LoraConfig:
    if found := list(_unsupported(settings)):
        raise InputError(
            f"it has {' and '.join(found[:3])}, and mpkspec merges only a plain LoRA; "
            "merge this one with PEFT's `merge_and_unload`, and load the result"
        )
    valid = _validated(settings)
    version = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(settings.get("peft_version")))
    return LoraConfig(
        rank=valid.r,
        alpha=valid.lora_alpha,
        is_rank_stabilised=bool(settings.get("use_rslora")),
        ranks=_patterns(valid.rank_pattern, "rank_pattern"),
        alphas=_patterns(valid.alpha_pattern, "alpha_pattern"),
        parameters=tuple(valid.target_parameters),
        peft_version=tuple(map(int, version.groups())) if version else (),
    )
