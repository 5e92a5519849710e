"""`mpkspec chat`."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from mpkspec.cli import common, generating
from mpkspec.cli.common import DeviceChoice, show, tell
from mpkspec.errors import InputError
from mpkspec.schema import limits

if TYPE_CHECKING:
    from mpkspec.api.conversation import Conversation

_PROMPT = "> "
_LINE_CHARACTERS = 100_000_000
_HELP = (
    "Ctrl-C stops an answer. /forget drops the oldest exchange, /clear drops all, "
    "and /exit or Ctrl-D leaves."
)
_WAYS_ON = "/forget drops the oldest exchange and /clear drops all; --max-context sets the limit"


def _typed_lines() -> Iterator[str]:
    tell(_HELP)
    if editable := bool(sys.stdout and sys.stdout.isatty()):
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and history
    try:
        while True:
            if not editable:
                print(_PROMPT, end="", file=sys.stderr, flush=True)
            yield input(_PROMPT if editable else "")
    except (EOFError, KeyboardInterrupt):
        tell("")


def _piped_lines() -> Iterator[str]:
    with suppress(KeyboardInterrupt):
        while line := sys.stdin.readline(_LINE_CHARACTERS):
            if len(line) == _LINE_CHARACTERS:
                raise InputError(f"a line of the input has over {_LINE_CHARACTERS:,} characters")
            yield line.removeprefix("\ufeff").rstrip("\r\n")


def _answer(conversation: "Conversation", text: str, max_context: int) -> None:
    stream = None
    with suppress(KeyboardInterrupt):
        stream = conversation.stream(text)
        for piece in stream:
            show(piece, end="")
    if stream:
        stream.close()
    show("")
    if stream is None or not (result := stream.generation).token_ids:
        tell("stopped before the answer began, so the message was dropped")
        return
    if result.finish_reason == "cancelled":
        tell("stopped; the conversation keeps this much of the answer")
    elif result.finish_reason == "length":
        full = result.prompt_tokens + len(result.token_ids) >= max_context
        tell(
            f"the answer was cut short, as the context of {max_context:,} is full; {_WAYS_ON}"
            if full
            else "the answer was cut short; --max-new-tokens sets the limit"
        )
    tell(generating.speed([result], with_reuse=True))


def _converse(conversation: "Conversation", lines: Iterator[str], max_context: int) -> bool:
    """Returns whether every message was answered."""
    from mpkspec.api.prompts import ContextFullError

    all_answered = True
    commands = {"/forget": conversation.forget_oldest, "/clear": conversation.clear}
    for line in lines:
        if (word := line.strip()) == "/exit":
            break
        if word == "/help":
            tell(_HELP)
        elif word in commands:
            commands[word]()
            tell(f"exchanges left: {len(conversation.messages) // 2}")
        elif word:
            try:
                _answer(conversation, line, max_context)
            except InputError as error:
                all_answered = False
                tell(error.report())
                if isinstance(error, ContextFullError):
                    has_history = len(conversation.messages) > 1
                    way_on = _WAYS_ON if has_history else "shorten it, or raise --max-context"
                    tell(f"the message was not sent; {way_on}")
    return all_answered


def chat(
    spec: common.SpecArgument,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=limits.SIZE, metavar="N", help="Of an answer; by default 2,048."),
    ] = None,
    temperature: generating.TemperatureOption = None,
    top_k: generating.TopKOption = None,
    top_p: generating.TopPOption = None,
    seed: generating.SeedOption = None,
    checkpoint_defaults: generating.CheckpointDefaultsOption = False,
    stop: generating.StopOption = None,
    weights: generating.WeightsOption = None,
    device: common.DeviceOption = DeviceChoice.auto,
    max_context: generating.MaxContextOption = None,
    cache_gb: common.CacheOption = None,
    tensor_parallel: common.TensorParallelOption = None,
    share_gpu: common.ShareGpuOption = False,
    overrides: common.SetOption = None,
) -> None:
    """Holds a conversation, a line for each message."""
    from mpkspec.api.conversation import opening
    from mpkspec.api.model import load_lowered
    from mpkspec.api.options import Options

    keywords = generating.keywords(temperature, top_k, top_p, seed, checkpoint_defaults, stop)
    options, messages = Options(**keywords), opening(system)
    if sys.stdin is None:
        raise InputError("chat reads its messages from stdin, which is closed")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # such a message is refused on its own
    lowered, typed = common.lowered(spec, overrides, tensor_parallel), sys.stdin.isatty()
    with load_lowered(
        lowered,
        weights,
        device,
        max_context,
        share_gpu=share_gpu,
        cache_gb=cache_gb,
        options=options,
        opening=messages,
    ) as model:
        conversation = model.chat(system, max_new_tokens, **keywords)
        lines = _typed_lines() if typed else _piped_lines()
        if not _converse(conversation, lines, model.max_context) and not typed:
            raise typer.Exit(InputError.exit_status)
