"""What a checkpoint's generation_config.json says about choosing tokens."""

import logging
from dataclasses import dataclass
from typing import Any

from mpkspec.errors import InputError
from mpkspec.schema.config.hf_config import cleaned

# What transformers takes for a key that is absent or null.
_ABSENT = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}

# Keys that change the text in transformers, each with the value at which it does nothing.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("encoder_repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class GenerationDefaults:
    do_sample: bool
    values: dict[str, Any]  # by the names of `Sampling`; checked only when they are used


def given_sampling(settings: dict[str, Any]) -> dict[str, Any]:
    """The sampling options that the file sets, with quoted numbers read as numbers."""
    return {k: value for k, value in cleaned(settings).items() if k in _ABSENT and value != []}


def read_generation_defaults(owner: str, settings: dict[str, Any]) -> GenerationDefaults:
    given = {key: value for key, value in cleaned(settings).items() if value != []}
    if not isinstance(do_sample := given.get("do_sample", False), bool):
        raise InputError(f"generation_config.json of {owner}: `do_sample` must be true or false")
    if not do_sample:
        log.warning("%s does not set `do_sample`, so its default is greedy", owner)
    if unsupported := [key for key, idle in _UNSUPPORTED.items() if given.get(key, idle) != idle]:
        log.warning(
            "ignoring what generation_config.json of %s sets but mpkspec does not take from it: %s",
            *(owner, ", ".join(unsupported)),
        )
    return GenerationDefaults(do_sample, _ABSENT | given_sampling(settings))
