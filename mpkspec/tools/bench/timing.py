"""Times generation, beside the floor that the device's memory bandwidth sets."""

import statistics
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from mpkspec.api.model import Model
from mpkspec.api.results import Generation
from mpkspec.device.cuda.backend import CudaBackend
from mpkspec.device.cuda.support import Support
from mpkspec.device.open import open_device
from mpkspec.errors import InputError
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.values import Value
from mpkspec.lower.pipeline import Lowered

RUNS = 5

# An H100 SXM that reads more slowly is throttled or shared, and would make the floor look high.
_H100_SXM, _H100_LEAST_BYTES_A_SECOND = "H100 80GB HBM3", 3.05e12


@dataclass(frozen=True)
class Bandwidth:
    device: str  # "cuda" or "cpu"
    device_name: str
    bytes_a_second: float

    @property
    def is_suspect(self) -> bool:
        return _H100_SXM in self.device_name and self.bytes_a_second < _H100_LEAST_BYTES_A_SECOND


@dataclass(frozen=True)
class Benchmark:
    spec: str
    device: str
    device_name: str
    ranks: int
    gpus: int  # that they ran on, or 1 for the CPU
    batch: int
    prompt_tokens: int  # of each sequence, as are the new ones
    new_tokens: int
    context_tokens: float  # that a sequence has cached, as the mean over the timed steps
    distinct_experts: float | None  # that a route chooses in a step, as a mean; counted for a batch
    ms_per_step: float  # the median of `runs_ms`
    runs_ms: list[float]
    tokens_per_second: float  # of all sequences
    first_token_ms: float  # until every sequence has one
    floor_ms: float
    ratio_to_floor: float
    bytes_per_step: int
    bandwidth_gb_s: float  # of the first GPU
    void: bool  # the card read too slowly for its floor to be trusted


@dataclass(frozen=True)
class Timing:
    """What the runs of one case showed. The fields are as in a Benchmark."""

    batch: int
    prompt_tokens: int
    new_tokens: int
    context_tokens: float
    runs_ms: list[float]
    first_token_ms: float
    experts: Mapping[Value, float] | None = None  # distinct ones in a step, for each route


def _cpu_bytes_a_second() -> float:
    """Through BLAS, which uses as many cores as the NumPy backend's matmuls do."""
    matrix, vector = np.ones((32_768, 4096), np.float32), np.ones(4096, np.float32)
    seconds = []
    for _ in range(RUNS):
        began = time.perf_counter()
        matrix @ vector
        seconds.append(time.perf_counter() - began)
    return matrix.nbytes / min(seconds)


def measure_bandwidth(choice: str) -> Bandwidth:
    if (device := open_device(choice)) is None:
        return Bandwidth("cpu", "the CPU", _cpu_bytes_a_second())
    with closing(device):
        return Bandwidth("cuda", device.gpu.name, Support(device).bandwidth())


def backend_of(model: Model) -> CudaBackend:
    if not isinstance(backend := model._engine.backend, CudaBackend):
        raise InputError("this is timed on a GPU, and the model is on the CPU")
    return backend


def random_prompts(lowered: Lowered, tokens: int, count: int) -> list[list[int]]:
    ids = np.random.default_rng(0).integers(lowered.graph.vocabulary, size=(count, tokens))
    return list(ids.tolist())


def random_prompt(lowered: Lowered, tokens: int) -> list[int]:
    return random_prompts(lowered, tokens, 1)[0]


def step_ms(run: list[Generation]) -> float:
    """Of the one sequence in `run`: from its first token to its last, over the steps between."""
    (only,) = run
    assert only.ms_per_token is not None
    return only.ms_per_token


def time_runs(
    model: Model, prompt: list[int], new_tokens: int, trace: str | None = None
) -> list[Generation]:
    """After one short run, which loads the kernels."""
    model.generate(prompt, 2, ignore_eos=True)
    return [model.generate(prompt, new_tokens, ignore_eos=True, trace=trace) for _ in range(RUNS)]


def timing_of(runs: list[Generation]) -> Timing:
    prompt_tokens, new_tokens = runs[0].prompt_tokens, len(runs[0].token_ids)
    # The first new token comes from the prompt, so the timed steps number one fewer.
    context = prompt_tokens + (new_tokens - 2) / 2
    first_token_ms = statistics.median(run.first_token_ms for run in runs)
    runs_ms = [step_ms([run]) for run in runs]
    return Timing(1, prompt_tokens, new_tokens, context, runs_ms, first_token_ms)


def summarise(lowered: Lowered, runs: list[Generation], bandwidth: Bandwidth) -> Benchmark:
    return beside_floor(lowered, timing_of(runs), bandwidth)


def count_gpus(lowered: Lowered, bandwidth: Bandwidth, share_gpu: bool) -> int:
    return 1 if share_gpu or bandwidth.device == "cpu" else lowered.plan.ranks


def beside_floor(
    lowered: Lowered, timing: Timing, bandwidth: Bandwidth, share_gpu: bool = False
) -> Benchmark:
    """The floor is the undivided model's, so what ranks hold twice counts against them."""
    gpus, median_ms = count_gpus(lowered, bandwidth, share_gpu), statistics.median(timing.runs_ms)
    step_bytes = floor_bytes(lowered.undivided, timing.context_tokens, timing.batch, timing.experts)
    for own in lowered.draft_passes():
        step_bytes += floor_bytes(own, timing.context_tokens, timing.batch)
    if bandwidth.device == "cpu":
        step_bytes *= 2  # float32
    floor_ms = step_bytes / (gpus * bandwidth.bytes_a_second) * 1e3
    return Benchmark(
        spec=lowered.spec.name,
        device=bandwidth.device,
        device_name=bandwidth.device_name,
        ranks=lowered.plan.ranks,
        gpus=gpus,
        batch=timing.batch,
        prompt_tokens=timing.prompt_tokens,
        new_tokens=timing.new_tokens,
        context_tokens=timing.context_tokens,
        distinct_experts=statistics.fmean(timing.experts.values()) if timing.experts else None,
        ms_per_step=median_ms,
        runs_ms=timing.runs_ms,
        tokens_per_second=timing.batch * 1e3 / median_ms,
        first_token_ms=timing.first_token_ms,
        floor_ms=floor_ms,
        ratio_to_floor=median_ms / floor_ms,
        bytes_per_step=int(step_bytes),
        bandwidth_gb_s=bandwidth.bytes_a_second / 1e9,
        void=bandwidth.is_suspect,
    )
