"""How tokens are chosen and where text ends, as a caller asks for it."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from mpkspec.api.prompts import check_text
from mpkspec.arguments import is_whole, shown
from mpkspec.checkpoint.open import Checkpoint
from mpkspec.errors import InputError
from mpkspec.ir.sampling import Sampling
from mpkspec.schema import limits

_COLDEST, _HOTTEST = 1e-6, 1e6
_SEEDS = 1 << 64
_FRESH_SEED_BITS = 32  # short to type, and exact in any reader of JSON
_STOP_STRINGS, _STOP_CHARACTERS = 256, 1_000

log = logging.getLogger("mpkspec")


class Keywords(TypedDict, total=False):
    """The arguments of `Options`, for the functions that pass them on."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    checkpoint_defaults: bool
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    schema: Mapping[str, Any] | None
    template_variables: Mapping[str, Any] | None
    prefix_cache: bool


def _is_real(number: Any) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool)


def _check_ranges(temperature: Any, top_k: Any, top_p: Any, seed: Any = None) -> None:
    def refuse(what: str, allowed: str, value: Any) -> InputError:
        return InputError(f"{what} must be {allowed}, not {shown(value)}")

    if temperature is not None and not (
        _is_real(temperature) and (temperature == 0 or _COLDEST <= temperature <= _HOTTEST)
    ):
        raise refuse("the temperature", "0 (greedy) or a number from 1e-6 to 1e6", temperature)
    if top_k is not None and not (is_whole(top_k) and 0 <= top_k <= limits.SIZE):
        raise refuse("top-k", f"a whole number from 0 (keeps all) to {limits.SIZE:,}", top_k)
    if top_p is not None and not (_is_real(top_p) and 0 < top_p <= 1):
        raise refuse("top-p", "a number above 0 and at most 1", top_p)
    if seed is not None and not (is_whole(seed) and 0 <= seed < _SEEDS):
        raise refuse("the seed", "a whole number from 0 to 2**64 - 1", seed)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple | set | frozenset):
        raise InputError(f"`stop` is text or a list of texts, not {type(stop).__name__}")
    if len(strings) > _STOP_STRINGS:
        raise InputError(f"there are {len(strings):,} stop strings; the most is {_STOP_STRINGS}")
    for string in strings:
        if not 1 <= len(check_text("a stop string", string)) <= _STOP_CHARACTERS:
            raise InputError(
                f"a stop string must have from 1 to {_STOP_CHARACTERS:,} characters, "
                f"not {len(string):,}"
            )
    return tuple(strings)


class Options:
    """Checked when made, without a checkpoint. None stands for a value that was not given."""

    def __init__(
        self,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        checkpoint_defaults: bool = False,
        min_p: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        prefix_cache: bool = False,
    ) -> None:
        """`tools` and `tool_choice` are as in OpenAI's chat API. `schema` is a JSON Schema.

        `logprobs` is how many of the likeliest tokens to report beside each chosen one.
        """
        _check_ranges(temperature, top_k, top_p, seed)
        if not isinstance(checkpoint_defaults, bool | np.bool_):
            raise InputError(
                f"`checkpoint_defaults` must be True or False, not {shown(checkpoint_defaults)}"
            )
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        self._given = {name: value for name, value in given.items() if value is not None}
        self._seed, self._checkpoint_defaults = seed, checkpoint_defaults
        self.stop = _stop_strings(stop)

    def distribution(self, checkpoint: Checkpoint) -> tuple[float, int, float]:
        """The temperature, top-k and top-p."""
        sampled, values = bool(self._given), {"temperature": 1, "top_k": 0, "top_p": 1.0}
        if self._checkpoint_defaults:
            defaults = checkpoint.generation_defaults
            sampled, values = sampled or defaults.do_sample, defaults.values
        values = values | self._given
        if not sampled or self._given.get("temperature") == 0:
            return 0, 0, 1
        try:
            _check_ranges(values["temperature"], values["top_k"], values["top_p"])
        except InputError as error:
            raise InputError(f"generation_config.json of {checkpoint.name}: {error}") from None
        return float(values["temperature"]), int(values["top_k"]), float(values["top_p"])

    def sampling(self, checkpoint: Checkpoint) -> Sampling:
        """With a fresh seed each time, unless one was given."""
        temperature, top_k, top_p = self.distribution(checkpoint)
        if not temperature:
            if self._seed is not None:
                log.info("the seed has no effect, as generation is greedy; give a temperature")
            return Sampling()
        seed = secrets.randbits(_FRESH_SEED_BITS) if self._seed is None else int(self._seed)
        log.info(
            "sampling with temperature %g, top-k %d, top-p %g and seed %d",
            *(temperature, top_k, top_p, seed),
        )
        return Sampling(temperature, top_k, top_p, seed)
