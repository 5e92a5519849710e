"""How tokens are chosen, where text ends and what a reply may be, as a caller asks for it."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypedDict

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mpkspec.arguments import as_python, shown
from mpkspec.checkpoint.open import Checkpoint
from mpkspec.errors import FieldError, InputError
from mpkspec.ir.sampling import MOST_BIASES, TOP_LOGPROBS, Sampling
from mpkspec.schema import limits
from mpkspec.text.messages import check_variables, json_text
from mpkspec.text.reply.wanted import check_wanted

_FRESH_SEED_BITS = 32  # short to type, and exact in any reader of JSON
_STOP_STRINGS, _STOP_CHARACTERS = 256, 1_000
_MOST_BIAS = 100
_PENALTIES = {"presence_penalty", "frequency_penalty", "repetition_penalty"}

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
    choice: Sequence[str] | None
    regex: str | None
    grammar: str | None
    min_tokens: int | None


class _OptionError(FieldError):
    def __str__(self) -> str:
        """Names the option so that it suits both the flag and the keyword."""
        return f"{self.field.replace('_', '-')} {self.problem}"


def _within(least: float, most: float, allowed: str) -> Any:
    return Field(default=0, ge=least, le=most, description=allowed)


class _Numbers(BaseModel):
    """The range of each number. A description says what is allowed, for the error message."""

    model_config = ConfigDict(strict=True)

    temperature: Annotated[float, Field(ge=0, le=0)] | Annotated[float, Field(ge=1e-6, le=1e6)] = (
        Field(default=0, description="0 (greedy) or a number from 1e-6 to 1e6")
    )
    top_k: int = _within(0, limits.SIZE, f"a whole number from 0 (keeps all) to {limits.SIZE:,}")
    top_p: float = Field(default=1, gt=0, le=1, description="a number above 0 and at most 1")
    min_p: float = _within(0, 1, "a number from 0 to 1")
    presence_penalty: float = _within(-2, 2, "a number from -2 to 2")
    frequency_penalty: float = _within(-2, 2, "a number from -2 to 2")
    repetition_penalty: float = _within(0.01, 100, "a number from 0.01 to 100, where 1 is none")
    seed: int = _within(0, 2**64 - 1, "a whole number from 0 to 2**64 - 1")
    logprobs: int = _within(0, TOP_LOGPROBS, f"a whole number from 0 to {TOP_LOGPROBS}")
    min_tokens: int = _within(0, limits.SIZE, f"a whole number from 0 to {limits.SIZE:,}")


class _Bias(BaseModel):
    model_config = ConfigDict(strict=True)

    token: int = Field(ge=0, le=limits.SIZE)
    bias: float = Field(ge=-_MOST_BIAS, le=_MOST_BIAS)


def _checked(**values: Any) -> dict[str, Any]:
    """Validates the values that are not None, and gives them as Python's own numbers."""
    given = {name: as_python(value) for name, value in values.items() if value is not None}
    try:
        return _Numbers(**given).model_dump(exclude_unset=True)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        allowed = _Numbers.model_fields[name].description
        raise _OptionError(name, f"must be {allowed}, not {shown(values[name])}") from None


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _OptionError(name, f"must be True or False, not {shown(value)}")
    return bool(value)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple | set | frozenset):
        raise _OptionError("stop", f"must be text or a list of texts, not {type(stop).__name__}")
    if len(strings) > _STOP_STRINGS:
        raise _OptionError("stop", f"has {len(strings):,} strings; the most is {_STOP_STRINGS}")
    for string in strings:
        if not (isinstance(string, str) and 1 <= len(string) <= _STOP_CHARACTERS):
            allowed = f"strings of 1 to {_STOP_CHARACTERS:,} characters"
            raise _OptionError("stop", f"must be {allowed}, not {shown(string)}")
        json_text("stop", string)
    return tuple(strings)


def _biases(given: Any) -> tuple[tuple[int, float], ...]:
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise _OptionError("logit_bias", f"must map token ids to numbers, not {shown(given)}")
    if len(given) > MOST_BIASES:
        raise _OptionError("logit_bias", f"has {len(given):,} tokens; the most is {MOST_BIASES:,}")
    return tuple(_bias(token, bias) for token, bias in given.items())


def _bias(token: Any, bias: Any) -> tuple[int, float]:
    try:
        entry = _Bias(token=as_python(token), bias=as_python(bias))
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("token",):
            problem = f"has the key {shown(token)}, which is no token id"
        else:
            problem = f"takes numbers from -{_MOST_BIAS} to {_MOST_BIAS}, not {shown(bias)}"
        raise _OptionError("logit_bias", problem) from None
    return entry.token, entry.bias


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
        choice: Sequence[str] | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        min_tokens: int | None = None,
    ) -> None:
        """`tools` and `tool_choice` are as in OpenAI's chat API. `schema` is a JSON Schema.
        In its place, `choice` lists the texts that the content may be, `regex` must match all of
        it, or `grammar` describes it in GBNF or Lark.

        `logprobs` is how many of the likeliest tokens to report beside each chosen one.
        """
        numbers = _checked(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            repetition_penalty=repetition_penalty,
            seed=seed,
            logprobs=logprobs,
            min_tokens=min_tokens,
        )
        self._seed: int | None = numbers.pop("seed", None)
        self.logprobs: int | None = numbers.pop("logprobs", None)
        self.min_tokens: int = numbers.pop("min_tokens", 0)
        self._given = numbers
        self._checkpoint_defaults = _switch("checkpoint_defaults", checkpoint_defaults)
        self.logit_bias, self.stop = _biases(logit_bias), _stop_strings(stop)
        patterns = {"choice": choice, "regex": regex, "grammar": grammar}
        self.wanted = check_wanted(tools, tool_choice, parallel_tool_calls, schema, **patterns)
        self.template_variables = check_variables(template_variables)
        self.prefix_cache = _switch("prefix_cache", prefix_cache)

    @property
    def wants_parts(self) -> bool:
        """With tools or a grammar, a reply is printed and remembered by its parts, not as text."""
        return bool(self.wanted.listed or self.wanted.content_field)

    def distribution(self, checkpoint: Checkpoint) -> Sampling:
        """The sampling settings, without a seed. Penalties apply to greedy generation too."""
        sampled, defaults = bool(self._given.keys() - _PENALTIES), {"temperature": 1}
        if self._checkpoint_defaults:
            own = checkpoint.generation_defaults
            sampled, defaults = sampled or own.do_sample, own.values
        values = defaults | self._given
        if not sampled or self._given.get("temperature") == 0:
            values = {name: value for name, value in values.items() if name in _PENALTIES}
        try:
            return Sampling(**_checked(**values), logit_bias=self.logit_bias)
        except InputError as error:
            raise InputError(f"generation_config.json of {checkpoint.name}: {error}") from None

    def sampling(self, checkpoint: Checkpoint) -> Sampling:
        """With a fresh seed each time, unless one was given."""
        how = self.distribution(checkpoint)
        if not how.temperature:
            if self._seed is not None:
                log.info("the seed has no effect, as generation is greedy; give a temperature")
            return how
        seed = secrets.randbits(_FRESH_SEED_BITS) if self._seed is None else self._seed
        min_p = f", min-p {how.min_p:g}" if how.min_p else ""
        settings = f"temperature {how.temperature:g}, top-k {how.top_k}, top-p {how.top_p:g}{min_p}"
        log.info("sampling with %s and seed %d", settings, seed)
        return replace(how, seed=seed)
