"""`mpkspec chat`."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpkspec.cli import common, generating
from mpkspec.cli.common import DeviceChoice, show_json, tell
from mpkspec.cli.generating import Printer
from mpkspec.errors import InputError
from mpkspec.schema import limits

if TYPE_CHECKING:
    from mpkspec.api.conversation import Conversation
    from mpkspec.api.prompts import Messages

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


def _answer(
    conversation: "Conversation", said: "str | Messages", max_context: int, printer: Printer | None
) -> None:
    """Prints one answer, as JSON if there is no printer."""
    stream = None
    with suppress(KeyboardInterrupt):
        stream = conversation.stream(said)
        for delta in stream.deltas():
            if printer:
                printer.add(delta)
    if stream:
        stream.close()
    result = stream.generation if stream else None
    if printer:
        printer.end(result)
    elif result:
        show_json(asdict(result))
    if not (result and result.token_ids):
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
    if calls := _awaited_calls(conversation):
        tell("give the result of " + ("each call on a line" if calls[1:] else "the call"))


def _awaited_calls(conversation: "Conversation") -> list[dict[str, Any]]:
    """The last answer's tool calls. The next lines of input are their results."""
    return list(conversation.messages[-1].get("tool_calls", ())) if conversation.messages else []


def _converse(
    conversation: "Conversation", lines: Iterator[str], max_context: int, printer: Printer | None
) -> bool:
    """Returns whether every message was answered."""
    from mpkspec.api.prompts import ContextFullError

    all_answered, results = True, list[dict[str, str]]()
    commands = {"/forget": conversation.forget_oldest, "/clear": conversation.clear}
    for line in lines:
        if (word := line.strip()) == "/exit":
            break
        if word == "/help":
            tell(_HELP)
        elif word in commands:
            commands[word]()
            results = results if _awaited_calls(conversation) else []
            tell(f"exchanges left: {sum(own['role'] == 'user' for own in conversation.messages)}")
        elif word:
            if calls := _awaited_calls(conversation):
                call_id = calls[len(results)]["id"]
                results.append({"role": "tool", "tool_call_id": call_id, "content": line})
                if len(results) < len(calls):
                    continue
            said, results = results or line, []
            try:
                _answer(conversation, said, max_context, printer)
            except InputError as error:
                all_answered = False
                tell(error.report())
                if isinstance(error, ContextFullError):
                    has_history = len(conversation.messages) > 1
                    way_on = _WAYS_ON if has_history else "shorten it, or raise --max-context"
                    tell(f"the message was not sent; {way_on}")
    return all_answered


def chat(
    context: typer.Context,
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
    min_tokens: generating.MinTokensOption = None,
    min_p: generating.MinPOption = None,
    presence_penalty: generating.PresencePenaltyOption = None,
    frequency_penalty: generating.FrequencyPenaltyOption = None,
    repetition_penalty: generating.RepetitionPenaltyOption = None,
    logit_bias: generating.LogitBiasOption = None,
    logprobs: generating.LogprobsOption = None,
    schema: generating.SchemaOption = None,
    choice: generating.ChoiceOption = None,
    regex: generating.RegexOption = None,
    grammar: generating.GrammarOption = None,
    tools: generating.ToolsOption = None,
    tool_choice: generating.ToolChoiceOption = None,
    parallel_tool_calls: generating.ParallelToolCallsOption = True,
    template_var: generating.TemplateVarOption = None,
    prefix_cache: generating.PrefixCacheOption = True,
    weights: generating.WeightsOption = None,
    adapter: common.AdapterOption = None,
    device: common.DeviceOption = DeviceChoice.auto,
    max_context: generating.MaxContextOption = None,
    cache_gb: common.CacheOption = None,
    tensor_parallel: common.TensorParallelOption = None,
    share_gpu: common.ShareGpuOption = False,
    as_json: common.JsonOption = False,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    draft: common.DraftOption = None,
    draft_tokens: common.DraftTokensOption = None,
) -> None:
    """Holds a conversation, a line for each message."""
    from mpkspec.api.conversation import opening
    from mpkspec.api.model import load_lowered
    from mpkspec.api.options import Options

    keywords = generating.keywords(context)
    options, messages = Options(**keywords), opening(system)
    if sys.stdin is None:
        raise InputError("chat reads its messages from stdin, which is closed")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # such a message is refused on its own
    typed = sys.stdin.isatty()
    lowered = common.lowered(spec, overrides, tensor_parallel, quantize, kv_cache)
    lowered = common.drafted(lowered, draft, draft_tokens)
    with load_lowered(
        lowered,
        weights,
        device,
        max_context,
        share_gpu=share_gpu,
        cache_gb=cache_gb,
        adapter=adapter,
        new_tokens=max_new_tokens,
        options=options,
        opening=messages,
    ) as model:
        conversation = model.chat(system, max_new_tokens, **keywords)
        lines = _typed_lines() if typed else _piped_lines()
        printer = None if as_json else Printer(options.wants_parts)
        if not _converse(conversation, lines, model.max_context, printer) and not typed:
            raise typer.Exit(InputError.exit_status)
