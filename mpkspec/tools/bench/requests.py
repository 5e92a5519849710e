"""Times a load of requests that all arrive at once, from their arrival to the last token."""

import time
from dataclasses import astuple, dataclass

import numpy as np

from mpkspec.api.model import Model
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Request, Sequence
from mpkspec.lower.pipeline import Lowered
from mpkspec.tools.bench.batch import submitted
from mpkspec.tools.bench.timing import Bandwidth, count_gpus

RUNS = 3
_WARM_UP_TOKENS = 8  # of the first request


@dataclass(frozen=True)
class LoadBenchmark:
    """Each time is the median of the runs' figures."""

    spec: str
    device: str
    device_name: str
    ranks: int
    gpus: int
    requests: int
    shortest_prompt: int  # in tokens
    longest_prompt: int
    all_prompt_tokens: int
    new_tokens: int  # of each request
    wall_s: float
    runs_s: list[float]
    tokens_per_second: float  # new ones, over the whole wall time
    token_gap_p50_ms: float  # between one token of a request and its next
    token_gap_p99_ms: float
    first_token_p50_ms: float
    bandwidth_gb_s: float
    void: bool


@dataclass(frozen=True)
class Run:
    wall_s: float
    gap_p50_s: float
    gap_p99_s: float
    first_token_p50_s: float

    @staticmethod
    def of(sequences: list[Sequence], arrived_s: float) -> "Run":
        gaps_s = np.concatenate([np.diff(sequence.times_s) for sequence in sequences])
        return Run(
            wall_s=max(sequence.times_s[-1] for sequence in sequences) - arrived_s,
            gap_p50_s=float(np.median(gaps_s)),
            gap_p99_s=float(np.percentile(gaps_s, 99, method="higher")),
            first_token_p50_s=float(np.median([s.times_s[0] for s in sequences])) - arrived_s,
        )


def mixed_prompts(lowered: Lowered, lengths: range, count: int) -> list[list[int]]:
    """Seeded. Their first tokens all differ, as far as the vocabulary allows."""
    random, vocabulary = np.random.default_rng(0), lowered.graph.vocabulary
    drawn = random.integers(lengths.start, lengths.stop, count)
    firsts = np.resize(random.permutation(vocabulary), count).tolist()
    return [
        [first, *random.integers(vocabulary, size=length - 1).tolist()]
        for first, length in zip(firsts, drawn, strict=True)
    ]


def _warm_up(engine: Engine, requests: list[Request]) -> None:
    """Submitting them compiles every kernel and allocates the pages. A few steps are enough."""
    with submitted(engine, requests) as sequences:
        first = sequences[0]
        if error := next((s.error for s in sequences if s.error), None):
            raise error
        engine.run_until(lambda: first.has_ended or len(first.times_s) >= _WARM_UP_TOKENS)


def _run(engine: Engine, requests: list[Request]) -> Run:
    arrived_s = time.perf_counter()
    with submitted(engine, requests) as sequences:
        engine.finish(sequences)
    return Run.of(sequences, arrived_s)


def time_load(
    model: Model,
    prompts: list[list[int]],
    new_tokens: int,
    bandwidth: Bandwidth,
    share_gpu: bool = False,
) -> LoadBenchmark:
    """Greedy, and past any stop token."""
    engine, lowered, lengths = model._engine, model._lowered, list(map(len, prompts))
    requests = [Request(np.array(prompt), new_tokens) for prompt in prompts]
    _warm_up(engine, requests)
    runs = [_run(engine, requests) for _ in range(RUNS)]
    median = Run(*np.median(list(map(astuple, runs)), axis=0).tolist())
    return LoadBenchmark(
        spec=lowered.spec.name,
        device=bandwidth.device,
        device_name=bandwidth.device_name,
        ranks=lowered.plan.ranks,
        gpus=count_gpus(lowered, bandwidth, share_gpu),
        requests=len(prompts),
        shortest_prompt=min(lengths),
        longest_prompt=max(lengths),
        all_prompt_tokens=sum(lengths),
        new_tokens=new_tokens,
        wall_s=median.wall_s,
        runs_s=[run.wall_s for run in runs],
        tokens_per_second=len(prompts) * new_tokens / median.wall_s,
        token_gap_p50_ms=median.gap_p50_s * 1e3,
        token_gap_p99_ms=median.gap_p99_s * 1e3,
        first_token_p50_ms=median.first_token_p50_s * 1e3,
        bandwidth_gb_s=bandwidth.bytes_a_second / 1e9,
        void=bandwidth.is_suspect,
    )
