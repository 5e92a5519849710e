"""The options and the output that `run` and `chat` share."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from mpkspec.arguments import shown
from mpkspec.cli.common import show, tell
from mpkspec.errors import InputError
from mpkspec.files import read_text
from mpkspec.json_files import parse_json, read_json, read_json_object

if TYPE_CHECKING:
    from mpkspec.api.options import Keywords
    from mpkspec.api.results import Delta, Generation

WeightsOption = Annotated[
    str | None, typer.Option(metavar="DIR|HUB_ID|random", help="Replaces the spec's checkpoint.")
]
MaxContextOption = Annotated[
    int | None, typer.Option(metavar="N", help="The most tokens, of prompt and answer together.")
]
TemperatureOption = Annotated[
    float | None, typer.Option(metavar="T", help="Samples at this temperature. 0 is greedy.")
]
TopKOption = Annotated[
    int | None, typer.Option(metavar="K", help="Samples from the K likeliest tokens.")
]
TopPOption = Annotated[
    float | None,
    typer.Option(metavar="P", help="Samples from the likeliest tokens that add up to P."),
]
SeedOption = Annotated[
    int | None, typer.Option(metavar="N", help="For sampling. By default a fresh one, reported.")
]
StopOption = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="Ends the text before this. May be repeated."),
]
CheckpointDefaultsOption = Annotated[
    bool, typer.Option("--checkpoint-defaults", help="Samples as generation_config.json says.")
]
MinPOption = Annotated[
    float | None,
    typer.Option(metavar="P", help="Samples from tokens at least P times as likely as the best."),
]
PresencePenaltyOption = Annotated[
    float | None, typer.Option(metavar="X", help="Lowers the logit of each token generated so far.")
]
FrequencyPenaltyOption = Annotated[
    float | None, typer.Option(metavar="X", help="Likewise, for each time that it was generated.")
]
RepetitionPenaltyOption = Annotated[
    float | None, typer.Option(metavar="X", help="As in transformers, where 1 is none.")
]
LogitBiasOption = Annotated[
    list[str] | None, typer.Option(metavar="ID=BIAS", help="Adds to a logit. May be repeated.")
]
LogprobsOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="With --json, each token's log-probability and the top N."),
]
SchemaOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the answer must follow.")
]
ChoiceOption = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="An allowed answer. May be repeated.")
]
RegexOption = Annotated[
    str | None, typer.Option(metavar="PATTERN", help="What the whole answer must match.")
]
GrammarOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A GBNF or Lark grammar for the answer.")
]
MinTokensOption = Annotated[
    int | None, typer.Option(metavar="N", help="No stop token or string counts in the first N.")
]
ToolsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON list of tools, in OpenAI's form.")
]
ToolChoiceOption = Annotated[
    str | None, typer.Option(metavar="auto|none|required|NAME", help="Which tools must be called.")
]
ParallelToolCallsOption = Annotated[
    bool, typer.Option(help="Whether an answer may call several tools.")
]
TemplateVarOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For the chat template. May be repeated."),
]
PrefixCacheOption = Annotated[
    bool, typer.Option(help="Reuses the KV cache of prompts that begin alike.")
]


def _parse_biases(texts: Iterable[str]) -> dict[int, float]:
    biases = {}
    for text in texts:
        token, _, bias = text.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise InputError(
                f"--logit-bias takes ID=BIAS, like 42=-100, not {shown(text)}"
            ) from None
    return biases


def _parse_variables(texts: Iterable[str]) -> dict[str, Any]:
    """A value is JSON if it reads as JSON, and otherwise text."""
    variables: dict[str, Any] = {}
    for text in texts:
        if not (match := re.fullmatch(r"(\w+)=(.*)", text, re.DOTALL)):
            raise InputError(f"--template-var takes NAME=VALUE, not {shown(text)}")
        name, value = match.groups()
        variables[name] = value
        with suppress(InputError):  # as text, Python's `False` would count as true
            variables[name] = parse_json(
                value.lower() if value in ("True", "False") else value, name
            )
    return variables


def keywords(context: typer.Context) -> "Keywords":
    """The Python API's keywords for a command's options. Most have the same name."""
    from mpkspec.api.options import Keywords
    from mpkspec.text.reply.pattern import PATTERN_BYTES

    given = context.params
    if given["logprobs"] is not None and not given["as_json"]:
        raise InputError("--logprobs needs --json, which prints them")
    own = {name: given.get(name) for name in Keywords.__annotations__}
    for name, read in (("schema", read_json_object), ("tools", read_json)):
        own[name] = None if given[name] is None else read(Path(given[name]))
    if given["grammar"] is not None:
        own["grammar"] = read_text(Path(given["grammar"]), PATTERN_BYTES)
    own["choice"] = given["choice"] or None
    own["logit_bias"] = _parse_biases(given["logit_bias"] or ())
    own["template_variables"] = _parse_variables(given["template_var"] or ())
    return cast("Keywords", own)


class Printer:
    """Replies as text. `by_parts` puts reasoning on stderr, and content and calls on stdout."""

    def __init__(self, by_parts: bool) -> None:
        self._by_parts, self._is_reasoning = by_parts, False

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            tell("")
        self._is_reasoning = False

    def add(self, delta: "Delta") -> None:
        if delta.reasoning and self._by_parts:
            tell(delta.reasoning, end="")
            self._is_reasoning = True
        if text := delta.content if self._by_parts else delta.text:
            self._end_reasoning()
            show(text, end="")

    def end(self, result: "Generation | None") -> None:
        self._end_reasoning()
        calls = result.tool_calls if result else []
        if not (result and calls) or result.content:
            show("")
        for call in calls:
            show(f"{call.name}({call.arguments})")


def speed(results: list["Generation"], with_reuse: bool = False) -> str:
    prompt_tokens = sum(result.prompt_tokens for result in results)
    prompt_ms = sum(result.first_token_ms for result in results)
    new_tokens = sum(len(result.token_ids) for result in results)
    reuse = f" ({sum(result.reused_tokens for result in results):,} reused)" if with_reuse else ""
    line = f"{prompt_tokens:,} prompt tokens{reuse} in {prompt_ms:,.1f} ms; {new_tokens:,} new"
    if steps := new_tokens - len(results):
        step_ms = sum((r.ms_per_token or 0) * (len(r.token_ids) - 1) for r in results) / steps
        line += f" at {step_ms:,.3f} ms a token ({1e3 / step_ms:,.1f} tokens/s)"
        if 0 < (rounds := sum(result.rounds for result in results)) < steps:
            line += f", {steps / rounds:.2f} tokens a round,"
    return f"{line} on {results[0].device}"
