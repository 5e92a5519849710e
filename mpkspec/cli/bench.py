"""`mpkspec bench`."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from mpkspec.cli import common
from mpkspec.cli.common import DeviceChoice, show, show_json
from mpkspec.errors import InputError, RunError, format_bytes
from mpkspec.schema import limits

if TYPE_CHECKING:
    from mpkspec.tools.bench.baseline import Baseline
    from mpkspec.tools.bench.requests import LoadBenchmark
    from mpkspec.tools.bench.rounds import RoundBenchmark
    from mpkspec.tools.bench.timing import Benchmark

_MOST_REQUESTS = 100_000


def _gpus(result: "Benchmark | LoadBenchmark") -> str:
    return f"{result.gpus} x " * (result.gpus > 1)


def _heading(result: "Benchmark | LoadBenchmark") -> str:
    ranks = f", {result.ranks} ranks" * (result.ranks > 1)
    return f"{result.spec} on {_gpus(result)}{result.device_name}{ranks}"


def _as_text(result: "Benchmark", step: str = "step") -> str:
    batch = f"batch {result.batch}, " * (result.batch > 1)
    experts = f", {result.distinct_experts:.1f} experts a route" if result.distinct_experts else ""
    return (
        f"{_heading(result)}, {batch}"
        f"{result.prompt_tokens:,} + {result.new_tokens:,} tokens, "
        f"median of {len(result.runs_ms)}\n"
        f"  {step:<13}{result.ms_per_step:.3f} ms\n"
        f"  tokens/s     {result.tokens_per_second:,.1f}\n"
        f"  floor        {result.floor_ms:.3f} ms ({format_bytes(result.bytes_per_step)} "
        f"at {_gpus(result)}{result.bandwidth_gb_s:,.0f} GB/s{experts})\n"
        f"  ratio        {result.ratio_to_floor:.3f}\n"
        f"  first token  {result.first_token_ms:.1f} ms"
    )


def _rounds_as_text(result: "RoundBenchmark") -> str:
    forced = f", forced to {result.forced_tokens}" * bool(result.forced_tokens)
    return (
        f"  drafter      {result.draft}, up to {result.draft_tokens} tokens\n"
        f"  accepted     {result.accepted_length:.2f} tokens a round{forced}"
    )


def _baseline_as_text(rival: "Baseline", ours: "Benchmark") -> str:
    return (
        f"baseline: a CUDA graph of {rival.launches_per_step:,} launches a step\n"
        f"  step         {rival.ms_per_step:.3f} ms "
        f"({rival.ms_per_step / ours.ms_per_step:.3f} times the megakernel's)\n"
        f"  tokens/s     {rival.tokens_per_second:,.1f}\n"
        f"  ratio        {rival.ratio_to_floor:.3f}\n"
        f"  first token  {rival.first_token_ms:.1f} ms"
    )


def _load_as_text(result: "LoadBenchmark") -> str:
    ends = dict.fromkeys((result.shortest_prompt, result.longest_prompt))
    return (
        f"{_heading(result)}, {result.requests:,} requests of "
        f"{' to '.join(f'{tokens:,}' for tokens in ends)} + {result.new_tokens:,} tokens, "
        f"median of {len(result.runs_s)}\n"
        f"  wall time    {result.wall_s:.3f} s\n"
        f"  tokens/s     {result.tokens_per_second:,.1f}\n"
        f"  token gap    {result.token_gap_p50_ms:.1f} ms at the median, "
        f"{result.token_gap_p99_ms:.1f} ms at the 99th percentile\n"
        f"  first token  {result.first_token_p50_ms:,.1f} ms at the median"
    )


def _prompt_lengths(text: str) -> range:
    if match := re.fullmatch(r"(\d{1,12})(?::(\d{1,12}))?", text.strip()):
        shortest, longest = int(match[1]), int(match[2] or match[1])
        if 1 <= shortest <= longest <= limits.SIZE:
            return range(shortest, longest + 1)
    raise typer.BadParameter(
        f"give a number from 1 to {limits.SIZE:,}, or a rising range of them such as 512:1536",
        param_hint="'--prompt-tokens'",
    )


def bench(
    spec: common.SpecArgument,
    batch: Annotated[
        int, typer.Option(metavar="N", help="The sequences to run side by side, up to 256.")
    ] = 1,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MOST_REQUESTS,
            metavar="N",
            help="Times N requests that arrive at once, prompts included, in place of a step.",
        ),
    ] = None,
    prompt_tokens: Annotated[
        str,
        typer.Option(metavar="N|MIN:MAX", help="Of each random prompt. A range takes --requests."),
    ] = "192",
    new_tokens: common.TimedNewOption = 128,
    weights: common.TimedWeightsOption = "random",
    adapter: common.AdapterOption = None,
    baseline: Annotated[
        bool,
        typer.Option("--baseline", help="Also times the same tasks as a CUDA graph of kernels."),
    ] = False,
    device: common.DeviceOption = DeviceChoice.auto,
    sms: common.SmsOption = None,
    cache_gb: common.CacheOption = None,
    tensor_parallel: common.TensorParallelOption = None,
    share_gpu: common.ShareGpuOption = False,
    as_json: common.JsonOption = False,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    draft: common.DraftOption = None,
    draft_tokens: common.DraftTokensOption = None,
    accept: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Forces N tokens a round, whatever was drafted."),
    ] = None,
) -> None:
    """Times a step, beside the floor that memory bandwidth sets."""
    from mpkspec.api.model import load_lowered
    from mpkspec.api.prompts import check_batch
    from mpkspec.tools.bench.batch import time_batch
    from mpkspec.tools.bench.requests import mixed_prompts, time_load
    from mpkspec.tools.bench.rounds import check_accept, time_rounds
    from mpkspec.tools.bench.timing import beside_floor, measure_bandwidth, random_prompts

    check_batch(batch)
    lengths = _prompt_lengths(prompt_tokens)
    if requests and (batch > 1 or baseline):
        raise InputError("`--requests` goes with neither `--batch` nor `--baseline`")
    if len(lengths) > 1 and not requests:
        raise InputError("a range of `--prompt-tokens` needs `--requests`")
    lowered = common.lowered(spec, overrides, tensor_parallel, quantize, kv_cache)
    lowered = common.drafted(lowered, draft, draft_tokens)
    check_accept(lowered, accept)
    if accept and requests:
        raise InputError("`--accept` does not go with `--requests`")
    if baseline and lowered.drafter:
        raise InputError("`--baseline` times plain decoding; add `--draft none`")
    if baseline:
        from mpkspec.tools.bench.baseline import check_baseline, time_baseline

        check_baseline(device, batch, lowered.plan.ranks)
    bandwidth = measure_bandwidth(device)
    if baseline:
        check_baseline(bandwidth.device)  # `auto` may have found no GPU
    placing, rival = (bandwidth.device, lengths[-1] + new_tokens, sms), None
    result: Benchmark | LoadBenchmark
    with load_lowered(
        lowered, weights, *placing, share_gpu=share_gpu, cache_gb=cache_gb, adapter=adapter
    ) as model:
        if requests:
            prompts = mixed_prompts(lowered, lengths, requests)
            result = time_load(model, prompts, new_tokens, bandwidth, share_gpu)
            text = _load_as_text(result)
        elif lowered.drafter:
            prompts = random_prompts(lowered, lengths[0], batch)
            result = time_rounds(model, prompts, new_tokens, accept, bandwidth, share_gpu)
            text = f"{_as_text(result, 'round')}\n{_rounds_as_text(result)}"
        else:
            prompts = random_prompts(lowered, lengths[0], batch)
            timing = time_batch(model, prompts, new_tokens)
            result = beside_floor(lowered, timing, bandwidth, share_gpu)
            text = _as_text(result)
            if baseline:
                rival = time_baseline(model, lowered, prompts[0], new_tokens, bandwidth)
                text += f"\n{_baseline_as_text(rival, result)}"
    if as_json:
        show_json(asdict(result) | ({"baseline": asdict(rival)} if rival else {}))
    else:
        show(text)
    if result.void:
        raise RunError("this run is void: the card is slow, as if throttled or shared")
