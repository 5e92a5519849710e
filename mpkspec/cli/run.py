"""`mpkspec run`."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpkspec.cli import common, generating
from mpkspec.cli.common import DeviceChoice, show, show_json, tell
from mpkspec.cli.debug import open_viewer, require_terminal
from mpkspec.errors import InputError, RunError
from mpkspec.schema import limits
from mpkspec.tools.prompts import parse_token_ids, read_messages, read_prompts

if TYPE_CHECKING:
    from mpkspec.api.results import Generation

_DEFAULT_PROMPT = "Once upon a time"


def _gather_prompts(
    text: str | None, ids: str | None, file: Path | None, messages: Path | None
) -> list[str | list[Any]]:
    if sum(given is not None for given in (text, ids, file, messages)) > 1:
        raise InputError("give only one of --prompt, --prompt-ids, --prompts and --messages")
    if messages is not None:
        return [read_messages(messages)]
    if file is not None:
        return read_prompts(file)
    if ids is not None:
        return [parse_token_ids(ids)]
    return [] if text is None else [text]


def _batch_speed(results: list["Generation"], rows: int) -> str:
    """The sequences overlap, so their own times do not add up."""
    prompt_tokens = sum(result.prompt_tokens for result in results)
    new_tokens = sum(len(result.token_ids) for result in results)
    wall_ms = max(result.last_token_ms for result in results)
    return (
        f"{len(results):,} prompts, up to {rows} at a time: {prompt_tokens:,} prompt tokens and "
        f"{new_tokens:,} new in {wall_ms:,.1f} ms ({new_tokens * 1e3 / wall_ms:,.1f} new tokens/s) "
        f"on {results[0].device}"
    )


@contextmanager
def _interruptible(as_json: bool) -> Iterator[None]:
    """Ends the line of text that Ctrl-C cuts short."""
    try:
        yield
    except KeyboardInterrupt:
        if not as_json:
            show("")
        tell("interrupted")
        raise


@contextmanager
def _viewed(kept: Path | None) -> Iterator[Path]:
    """Where to save the trace. The viewer opens on it afterwards, even if the run failed."""
    from mpkspec.trace.file import load_trace

    require_terminal()
    with tempfile.TemporaryDirectory() as folder:
        path, began_ns = kept or Path(folder, "run.mpktrace"), time.time_ns()
        try:
            yield path
        except RunError:
            if path.exists() and path.stat().st_mtime_ns >= began_ns:
                open_viewer(load_trace(path))
            raise
        open_viewer(load_trace(path))


def run(
    context: typer.Context,
    spec: common.SpecArgument,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to continue.")
    ] = None,
    prompt_ids: Annotated[
        str | None, typer.Option(metavar="1,2,3", help="The prompt as token ids.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="One prompt a line: text, or .jsonl.")
    ] = None,
    messages: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A conversation to answer, as JSON.")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The prompts to run side by side; 32 by default, up to 256."
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Applies the chat template.")] = False,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=limits.SIZE, metavar="N", help="By default 128, if the context allows."
        ),
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Runs past stop tokens.")
    ] = False,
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
    prefix_cache: generating.PrefixCacheOption = False,
    weights: generating.WeightsOption = None,
    adapter: common.AdapterOption = None,
    device: common.DeviceOption = DeviceChoice.auto,
    max_context: generating.MaxContextOption = None,
    cache_gb: common.CacheOption = None,
    sms: common.SmsOption = None,
    deadline: common.DeadlineOption = limits.DEADLINE_S,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=common.not_stdout, help="Saves when each task ran."),
    ] = None,
    view: Annotated[bool, typer.Option("--view", help="Then opens the trace's timeline.")] = False,
    tensor_parallel: common.TensorParallelOption = None,
    share_gpu: common.ShareGpuOption = False,
    as_json: common.JsonOption = False,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    draft: common.DraftOption = None,
    draft_tokens: common.DraftTokensOption = None,
) -> None:
    """Generates text, greedily unless asked to sample."""
    from mpkspec.api.model import load_lowered
    from mpkspec.api.options import Options
    from mpkspec.api.prompts import check_batch
    from mpkspec.checkpoint.overwrite import check_output

    keywords = generating.keywords(context)
    options, batch = Options(**keywords), check_batch(batch)
    given = _gather_prompts(prompt, prompt_ids, prompts, messages)
    lowered = common.lowered(spec, overrides, tensor_parallel, quantize, kv_cache)
    lowered = common.drafted(lowered, draft, draft_tokens)
    if trace:
        inputs, specs = (prompts, messages, schema, grammar, tools), lowered.with_drafters_sources
        check_output(trace, *inputs, spec=specs, weights=weights, adapter=adapter)
    with (
        _viewed(trace) if view else nullcontext(trace) as trace_path,
        load_lowered(
            lowered,
            weights,
            device,
            max_context,
            sms,
            deadline,
            share_gpu=share_gpu,
            cache_gb=cache_gb,
            adapter=adapter,
            prompts=given or [_DEFAULT_PROMPT],
            new_tokens=max_new_tokens,
            chat=chat,
            options=options,
        ) as model,
        _interruptible(as_json),
    ):
        if not given:
            tell(f'no prompt was given, so using "{_DEFAULT_PROMPT}"')
        printer = generating.Printer(options.wants_parts)
        results = model.generate(
            given or [_DEFAULT_PROMPT],
            max_new_tokens,
            chat=chat,
            ignore_eos=ignore_eos,
            batch=batch,
            on_delta=None if as_json else printer.add,
            on_done=(lambda result: show_json(asdict(result))) if as_json else printer.end,
            trace=trace_path,
            **keywords,
        )
        rows = min(batch, len(results))
        tell(_batch_speed(results, rows) if rows > 1 else generating.speed(results))
