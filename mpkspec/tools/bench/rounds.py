"""Times the rounds of speculative decoding, over those alone in which every sequence decodes."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from mpkspec.api.model import Model
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Request, Sequence
from mpkspec.errors import InputError
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.step_tables import COMMANDS_AHEAD
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema import limits
from mpkspec.tools.bench.batch import submitted
from mpkspec.tools.bench.timing import RUNS, Bandwidth, Benchmark, Timing, beside_floor


@dataclass(frozen=True)
class RoundBenchmark(Benchmark):
    """A step is a round, or a plain step where the engine chose not to draft."""

    draft: str
    draft_tokens: int
    forced_tokens: int | None  # that each round gave, whatever its drafts
    accepted_length: float  # the mean of the tokens that a round gave a sequence
    ms_per_round: float
    drafting_share: float  # of the steps; the floor counts a drafter's passes only in those


class _Run(NamedTuple):
    round_ms: float
    accepted_length: float
    context_tokens: float
    first_token_ms: float
    drafting_share: float


def check_accept(lowered: Lowered, accept: int | None) -> None:
    if accept and not lowered.drafter:
        raise InputError("`--accept` needs a drafter, such as `--draft ngram`")
    if accept and lowered.drafter and accept > (most := lowered.drafter.tokens + 1):
        raise InputError(f"a round of {most - 1} drafts gives at most {most} tokens, not {accept}")


@contextmanager
def every_round_drafting(model: Model, forced_tokens: int = 0) -> Iterator[None]:
    """With all the drafts that fit. But if it is forced to accept none, the engine may give up."""
    engine = model._engine

    def set_to(adapts: bool, forced: int) -> None:
        with engine.exclusive() as backend:
            engine.drain()
            assert engine.scheduler.speculation
            engine.scheduler.speculation.adapts = adapts
            backend.force_tokens(forced)

    set_to(forced_tokens == 1, forced_tokens)
    try:
        yield
    finally:
        set_to(True, 0)


def _drafting_steps(engine: Engine, sequences: list[Sequence], new_tokens: int) -> int:
    """Runs them to the end of the timed steps. Gives in how many of those any drafted."""
    assert engine.scheduler.speculation
    totals, steps = engine.scheduler.speculation.totals, 0

    def have(tokens: int) -> Iterator[bool]:
        return (len(s.times_s) >= tokens or s.has_ended for s in sequences)

    engine.run_until(lambda: all(have(1)))
    while not any(have(new_tokens)):
        rounds = totals.rounds
        engine.run_until(lambda: totals.rounds > rounds or any(have(new_tokens)))  # noqa: B023
        steps += totals.rounds > rounds
    return steps


def _shared_rounds(sequences: list[Sequence], new_tokens: int, drafting_steps: int) -> _Run:
    """A step gives all its tokens the same time."""
    begun_s = max(sequence.times_s[0] for sequence in sequences)
    end_s = min(sequence.times_s[new_tokens - 1] for sequence in sequences)
    rounds = len({at for s in sequences for at in s.times_s if begun_s < at <= end_s})
    if not rounds:
        raise InputError("some sequences ended before others began; ask for more new tokens")
    before, after = (
        statistics.fmean(sum(at <= until for at in s.times_s) for s in sequences)
        for until in (begun_s, end_s)
    )
    return _Run(
        (end_s - begun_s) * 1e3 / rounds,
        (after - before) / rounds,
        len(sequences[0].request.prompt) + (before + after) / 2 - 1,
        (begun_s - min(s.began_s for s in sequences)) * 1e3,
        drafting_steps / rounds,
    )


def _runs(model: Model, prompts: list[list[int]], new_tokens: int) -> list[_Run]:
    """After one that loads the kernels. Each runs on, as the last rounds would have fewer rows."""
    lowered, runs = model._lowered, []
    assert lowered.drafter
    room = (lowered.graph.most_positions or limits.SIZE) - len(prompts[0])
    count = min(new_tokens + COMMANDS_AHEAD * (lowered.drafter.tokens + 1), room)
    requests = [Request(np.array(prompt), count) for prompt in prompts]
    for _ in range(1 + RUNS):
        with submitted(model._engine, requests) as sequences:
            drafting_steps = _drafting_steps(model._engine, sequences, new_tokens)
            model._engine.finish(sequences)
        runs.append(_shared_rounds(sequences, new_tokens, drafting_steps))
    return runs[1:]


def _less_unread_passes(step: Benchmark, lowered: Lowered, drafting_share: float) -> Benchmark:
    """A step in which nobody drafts has only the drafter's last pass, which keeps its cache."""
    graphs = lowered.undivided, *lowered.draft_passes()
    sizes = [floor_bytes(own, step.context_tokens, step.batch) for own in graphs]
    read = 1 - (1 - drafting_share) * sum(sizes[1:-1]) / sum(sizes)
    return replace(
        step,
        bytes_per_step=round(read * step.bytes_per_step),
        floor_ms=read * step.floor_ms,
        ratio_to_floor=step.ratio_to_floor / read,
    )


def time_rounds(
    model: Model,
    prompts: list[list[int]],
    new_tokens: int,
    accept: int | None,
    bandwidth: Bandwidth,
    share_gpu: bool = False,
) -> RoundBenchmark:
    if accept:
        with every_round_drafting(model, accept):
            runs = _runs(model, prompts, new_tokens)
    else:
        runs = _runs(model, prompts, new_tokens)
    lowered, median = model._lowered, _Run(*map(statistics.median, zip(*runs, strict=True)))
    assert lowered.drafter
    sizes = len(prompts), len(prompts[0]), new_tokens, median.context_tokens
    timing = Timing(*sizes, [run.round_ms for run in runs], median.first_token_ms)
    step = beside_floor(lowered, timing, bandwidth, share_gpu)
    step = _less_unread_passes(step, lowered, median.drafting_share)
    step = replace(step, tokens_per_second=step.tokens_per_second * median.accepted_length)
    return RoundBenchmark(
        **asdict(step),
        draft=lowered.drafter.name,
        draft_tokens=lowered.drafter.tokens,
        forced_tokens=accept,
        accepted_length=median.accepted_length,
        ms_per_round=step.ms_per_step,
        drafting_share=median.drafting_share,
    )
