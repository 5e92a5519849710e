"""Times generation, beside the floor that the device's memory bandwidth sets."""

import statistics
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from mpkspec.api.model import Model
from mpkspec.api.transcript import Generation
from mpkspec.device.cuda.backend import GpuExecutor
from mpkspec.device.cuda.support import Support
from mpkspec.device.open import open_device
from mpkspec.errors import InputError
from mpkspec.ir.cost import floor_bytes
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
    ms_per_step: float  # the median of `runs_ms`
    runs_ms: list[float]
    tokens_per_second: float  # of all sequences
    first_token_ms: float  # until every sequence has one
    floor_ms: float
    ratio_to_floor: float
    bytes_per_step: int
    bandwidth_gb_s: float  # of the first GPU
    void: bool  # the card read too slowly for its floor to be trusted


def _cpu_bytes_a_second() -> float:
    """Through BLAS, which uses as many cores as the executor's products do."""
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


def executor_of(model: Model) -> GpuExecutor:
    if not isinstance(executor := model._executor, GpuExecutor):
        raise InputError("this is timed on a GPU, and the model is on the CPU")
    return executor


def random_prompts(lowered: Lowered, tokens: int, count: int) -> list[list[int]]:
    ids = np.random.default_rng(0).integers(lowered.graph.vocabulary, size=(count, tokens))
    return list(ids.tolist())


def random_prompt(lowered: Lowered, tokens: int) -> list[int]:
    return random_prompts(lowered, tokens, 1)[0]


def _all_begun_ms(batch: list[Generation]) -> float:
    return max(row.first_token_ms for row in batch)


def step_ms(batch: list[Generation]) -> float:
    """From when every sequence has its first token to the last, over the steps between."""
    ended_ms = max(row.last_token_ms for row in batch)
    return (ended_ms - _all_begun_ms(batch)) / (len(batch[0].token_ids) - 1)


def time_batches(
    model: Model, prompts: list[list[int]], new_tokens: int, trace: str | None = None
) -> list[list[Generation]]:
    """After one short run, which loads the kernels."""

    def run(count: int, trace: str | None) -> list[Generation]:
        batch = model.generate(prompts, count, batch=len(prompts), ignore_eos=True, trace=trace)
        if any(row.last_token_ms < _all_begun_ms(batch) for row in batch):
            raise InputError(
                f"{len(prompts)} sequences of {len(prompts[0]) + new_tokens:,} tokens do not fit "
                "in memory together; ask for a smaller batch, or fewer tokens"
            )
        return batch

    run(2, None)
    return [run(new_tokens, trace) for _ in range(RUNS)]


def time_runs(
    model: Model, prompt: list[int], new_tokens: int, trace: str | None = None
) -> list[Generation]:
    return [run for (run,) in time_batches(model, [prompt], new_tokens, trace)]


def summarise(lowered: Lowered, runs: list[Generation], bandwidth: Bandwidth) -> Benchmark:
    return summarise_batches(lowered, [[run] for run in runs], bandwidth)


def summarise_batches(
    lowered: Lowered, runs: list[list[Generation]], bandwidth: Bandwidth, share_gpu: bool = False
) -> Benchmark:
    """The floor is the undivided model's, so what ranks hold twice counts against them."""
    gpus = 1 if share_gpu or bandwidth.device == "cpu" else lowered.plan.ranks
    rows, first = len(runs[0]), runs[0][0]
    prompt_tokens, new_tokens = first.prompt_tokens, len(first.token_ids)
    runs_ms = [step_ms(run) for run in runs]
    median_ms = statistics.median(runs_ms)
    # The first new token comes from the prompt, so the timed steps number one fewer.
    step_bytes = floor_bytes(lowered.undivided, prompt_tokens + (new_tokens - 2) / 2, rows)
    if bandwidth.device == "cpu":
        step_bytes *= 2  # float32
    floor_ms = step_bytes / (gpus * bandwidth.bytes_a_second) * 1e3
    return Benchmark(
        spec=lowered.spec.name,
        device=bandwidth.device,
        device_name=bandwidth.device_name,
        ranks=lowered.plan.ranks,
        gpus=gpus,
        batch=rows,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        ms_per_step=median_ms,
        runs_ms=runs_ms,
        tokens_per_second=rows * 1e3 / median_ms,
        first_token_ms=statistics.median(map(_all_begun_ms, runs)),
        floor_ms=floor_ms,
        ratio_to_floor=median_ms / floor_ms,
        bytes_per_step=int(step_bytes),
        bandwidth_gb_s=bandwidth.bytes_a_second / 1e9,
        void=bandwidth.is_suspect,
    )
