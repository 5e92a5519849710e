"""Options that several commands take, and their way of printing."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpkspec.errors import printable
from mpkspec.schema import limits

if TYPE_CHECKING:
    from mpkspec.lower.pipeline import Lowered

STDOUT = Path("-")


class DeviceChoice(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


SpecArgument = Annotated[
    str,
    typer.Argument(
        metavar="SPEC", help="A YAML file, a shipped spec's name, a checkpoint folder or a Hub id."
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Overrides a param. May be repeated."),
]
QuantizeOption = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT",
        help="Such as fp8, int4, mxfp4, nvfp4 or lossless, in place of the "
        "spec's `quantize`. Add +head for the logits' matrix.",
    ),
]
KvCacheOption = Annotated[
    str | None,
    typer.Option(metavar="bf16|fp8", help="The KV cache's format, in place of the spec's."),
]
AdapterOption = Annotated[
    str | None,
    typer.Option(metavar="DIR|HUB_ID", help="A PEFT LoRA adapter, to merge into the weights."),
]
DraftOption = Annotated[
    str | None,
    typer.Option(
        metavar="ngram|mtp|SPEC|none", help="Decodes speculatively, in place of the spec's `draft`."
    ),
]
DraftTokensOption = Annotated[
    int | None,
    typer.Option(min=1, max=limits.DRAFT_TOKENS, metavar="N", help="The most to draft in a round."),
]
DeviceOption = Annotated[DeviceChoice, typer.Option(help="auto takes a GPU if there is one.")]
SmsOption = Annotated[
    int | None, typer.Option(min=1, max=limits.SMS, metavar="N", help="Lowers for this many SMs.")
]
DeadlineOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="The longest wait inside the kernel.")
]
TensorParallelOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=limits.RANKS,
        metavar="N",
        help="Divides the model over N GPUs, in place of the spec's `parallel`.",
    ),
]
ShareGpuOption = Annotated[
    bool, typer.Option("--share-gpu", help="Runs all those ranks on one GPU, as a test.")
]
CacheOption = Annotated[
    float | None,
    typer.Option(
        metavar="GIB", help="Limits the KV cache on each GPU. By default it may take what is free."
    ),
]
TimedPromptOption = Annotated[
    int, typer.Option(min=1, max=limits.SIZE, metavar="N", help="Of each random prompt.")
]
TimedNewOption = Annotated[
    int, typer.Option(min=2, max=limits.SIZE, metavar="N", help="To generate in each run.")
]
TimedWeightsOption = Annotated[
    str, typer.Option(metavar="DIR|HUB_ID|random", help="The weights to time.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Prints JSON.")]


def all_overrides(
    overrides: list[str] | None, quantize: str | None, kv_cache: str | None
) -> tuple[str, ...]:
    if quantize is kv_cache is None:
        return tuple(overrides or ())
    # A trace opens faster without the compiler.
    from mpkspec.lower.pipeline import with_format_overrides

    return with_format_overrides(overrides, quantize, kv_cache)


def lowered(
    spec: str,
    overrides: list[str] | None,
    ranks: int | None,
    quantize: str | None,
    kv_cache: str | None,
) -> "Lowered":
    from mpkspec.checkpoint.as_spec import resolve_spec
    from mpkspec.lower.pipeline import lower

    return lower(resolve_spec(spec), all_overrides(overrides, quantize, kv_cache), ranks)


def drafted(model: "Lowered", draft: str | None, tokens: int | None) -> "Lowered":
    from mpkspec.api.drafter import with_draft

    return with_draft(model, draft, tokens)


def not_stdout(path: Path | None) -> Path | None:
    """Whoever gives `-` as an output wants stdout, and never a file of that name."""
    if path == STDOUT:
        raise typer.BadParameter("this cannot go to stdout, so give a name in place of `-`")
    return path


def output_option(metavar: str, description: str) -> Any:
    return typer.Option("-o", "--output", metavar=metavar, callback=not_stdout, help=description)


def show(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def show_json(data: Any, indent: int | None = None) -> None:
    print(json.dumps(data, indent=indent), flush=True)


def tell(text: str, end: str = "\n") -> None:
    if sys.stderr:  # `print` would take stdout in place of a closed one
        print(printable(text), end=end, file=sys.stderr, flush=True)
