"""Times the megakernel's rival: the same tasks, as a kernel for each op in a CUDA graph."""

import itertools
from dataclasses import dataclass

from mpkspec.api.model import Model
from mpkspec.device.cuda.backend import CudaBackend
from mpkspec.device.cuda.baseline import GraphLauncher, one_kernel_per_op
from mpkspec.emit.baseline import require_dependent_launch
from mpkspec.errors import InputError
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema.tuning import Tuning
from mpkspec.tools.bench.timing import Bandwidth, step_ms, summarise, time_runs

_TILES_IN_FLIGHT, _PREFETCH_TILES = (2, 3, 4), (0, 8)
_TRIAL_TOKENS = 32


@dataclass(frozen=True)
class Baseline:
    """The first five are as in a Benchmark."""

    ms_per_step: float
    runs_ms: list[float]
    tokens_per_second: float
    first_token_ms: float
    ratio_to_floor: float
    launches_per_step: int
    ring_tiles: int
    blocks_per_sm: int
    tiles_in_flight: int
    prefetch_tiles: int


def check_baseline(device: str, batch: int = 1, ranks: int = 1) -> None:
    if ranks > 1:
        raise InputError("the baseline runs on one GPU; give `--tensor-parallel 1`")
    if batch > 1:
        raise InputError("the baseline runs one sequence; leave out `--batch` or `--baseline`")
    if device == "cpu":
        raise InputError("the baseline is a CUDA graph, so it needs a GPU, and this run has none")


def _choose_pacing(launcher: GraphLauncher, model: Model, prompt: list[int], tokens: int) -> None:
    """The megakernel's schedule was tuned for it, so the rival gets the best of a few."""

    def trial_ms(tuning: Tuning) -> float:
        launcher.tuning = tuning
        return step_ms([model.generate(prompt, tokens, ignore_eos=True)])

    pacings = [
        launcher.tuning.but(attention_parts=parts, tiles_in_flight=in_flight, prefetch_tiles=ahead)
        for parts in dict.fromkeys([launcher.tuning.attention_parts, 1])  # a merge costs a launch
        for in_flight, ahead in itertools.product(_TILES_IN_FLIGHT, _PREFETCH_TILES)
    ]
    trial_ms(pacings[0])  # a graph's first replay is slower
    launcher.tuning = min(pacings, key=trial_ms)


def time_baseline(
    model: Model, lowered: Lowered, prompt: list[int], new_tokens: int, bandwidth: Bandwidth
) -> Baseline:
    """With the weights and the cache of `model`, and by the method that times its megakernel."""
    backend, length = model._engine.backend, len(prompt) + new_tokens
    check_baseline(backend.device, ranks=lowered.plan.ranks)
    assert isinstance(backend, CudaBackend)
    require_dependent_launch(backend.cuda.gpu)
    with one_kernel_per_op(backend, length) as launcher:
        _choose_pacing(launcher, model, prompt, min(new_tokens, _TRIAL_TOKENS))
        timed = summarise(lowered, time_runs(model, prompt, new_tokens), bandwidth)
        last = launcher.graphs(backend.bucket_for(1, length - 2).name)
        return Baseline(
            ms_per_step=timed.ms_per_step,
            runs_ms=timed.runs_ms,
            tokens_per_second=timed.tokens_per_second,
            first_token_ms=timed.first_token_ms,
            ratio_to_floor=timed.ratio_to_floor,
            launches_per_step=len(last.kernels.launches),
            ring_tiles=last.kernels.source.resources.ring_slots,
            blocks_per_sm=last.blocks_an_sm,
            tiles_in_flight=launcher.tuning.tiles_in_flight,
            prefetch_tiles=launcher.tuning.prefetch_tiles,
        )
