"""The options and the figures that `run` and `chat` share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from mpkspec.api.options import Keywords
    from mpkspec.api.results import Generation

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


def keywords(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    checkpoint_defaults: bool,
    stop: list[str] | None,
) -> "Keywords":
    return {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "checkpoint_defaults": checkpoint_defaults,
        "stop": stop,
    }


def speed(results: list["Generation"], with_reuse: bool = False) -> str:
    prompt_tokens = sum(result.prompt_tokens for result in results)
    prompt_ms = sum(result.first_token_ms for result in results)
    new_tokens = sum(len(result.token_ids) for result in results)
    reuse = f" ({sum(result.reused_tokens for result in results):,} reused)" if with_reuse else ""
    line = f"{prompt_tokens:,} prompt tokens{reuse} in {prompt_ms:,.1f} ms; {new_tokens:,} new"
    if steps := new_tokens - len(results):
        step_ms = sum((r.ms_per_token or 0) * (len(r.token_ids) - 1) for r in results) / steps
        line += f" at {step_ms:,.3f} ms a token ({1e3 / step_ms:,.1f} tokens/s)"
    return f"{line} on {results[0].device}"
