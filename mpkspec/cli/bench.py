"""`mpkspec bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from mpkspec.cli import common
from mpkspec.cli.common import DeviceChoice, show, show_json
from mpkspec.errors import RunError, format_bytes

if TYPE_CHECKING:
    from mpkspec.tools.baseline import Baseline
    from mpkspec.tools.bench import Benchmark


def _as_text(result: "Benchmark") -> str:
    gpus = f"{result.gpus} x " * (result.gpus > 1)
    ranks = f"{result.ranks} ranks, " * (result.ranks > 1)
    batch = f"batch {result.batch}, " * (result.batch > 1)
    return (
        f"{result.spec} on {gpus}{result.device_name}, {ranks}{batch}"
        f"{result.prompt_tokens:,} + {result.new_tokens:,} tokens, "
        f"median of {len(result.runs_ms)}\n"
        f"  step         {result.ms_per_step:.3f} ms\n"
        f"  tokens/s     {result.tokens_per_second:,.1f}\n"
        f"  floor        {result.floor_ms:.3f} ms ({format_bytes(result.bytes_per_step)} "
        f"at {gpus}{result.bandwidth_gb_s:,.0f} GB/s)\n"
        f"  ratio        {result.ratio_to_floor:.3f}\n"
        f"  first token  {result.first_token_ms:.1f} ms"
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


def bench(
    spec: common.SpecArgument,
    batch: Annotated[
        int, typer.Option(metavar="N", help="The sequences to run side by side, up to 32.")
    ] = 1,
    prompt_tokens: common.TimedPromptOption = 192,
    new_tokens: common.TimedNewOption = 128,
    weights: common.TimedWeightsOption = "random",
    baseline: Annotated[
        bool,
        typer.Option("--baseline", help="Also times the same tasks as a CUDA graph of kernels."),
    ] = False,
    device: common.DeviceOption = DeviceChoice.auto,
    sms: common.SmsOption = None,
    tensor_parallel: common.TensorParallelOption = None,
    share_gpu: common.ShareGpuOption = False,
    as_json: common.JsonOption = False,
    overrides: common.SetOption = None,
) -> None:
    """Times a step, beside the floor that memory bandwidth sets."""
    from mpkspec.api.model import load_lowered
    from mpkspec.api.prompts import check_batch
    from mpkspec.tools import bench as tool
    from mpkspec.tools.baseline import check_baseline, time_baseline

    check_batch(batch)
    lowered = common.lowered(spec, overrides, tensor_parallel)
    if baseline:
        check_baseline(device, batch, lowered.plan.ranks)
    bandwidth = tool.measure_bandwidth(device)
    if baseline:
        check_baseline(bandwidth.device)  # `auto` may have found no GPU
    placing = bandwidth.device, prompt_tokens + new_tokens, sms
    with load_lowered(lowered, weights, *placing, share_gpu=share_gpu) as model:
        prompts = tool.random_prompts(lowered, prompt_tokens, batch)
        runs = tool.time_batches(model, prompts, new_tokens)
        rival = (
            time_baseline(model, lowered, prompts[0], new_tokens, bandwidth) if baseline else None
        )
    result = tool.summarise_batches(lowered, runs, bandwidth, share_gpu)
    if as_json:
        show_json(asdict(result) | ({"baseline": asdict(rival)} if rival else {}))
    else:
        show(_as_text(result))
        if rival:
            show(_baseline_as_text(rival, result))
    if result.void:
        raise RunError("this run is void: the card is slow, as if throttled or shared")
