"""Times a batch's step, over those steps alone in which every sequence decodes.

Early sequences decode while later ones are still in prefill. Each is lengthened by its head
start, so that all of them share the steps that were asked for, and end together.
"""

import statistics
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mpkspec.api.model import Model
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Logits, Request, Sequence
from mpkspec.errors import InputError
from mpkspec.ir.values import Array, Value
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema import limits
from mpkspec.tools.bench.timing import RUNS, Timing, time_runs, timing_of


@contextmanager
def submitted(engine: Engine, requests: list[Request]) -> Iterator[list[Sequence]]:
    """Afterwards the engine is idle and their pages are free, so the next run starts afresh."""
    sequences = engine.submit(requests)
    try:
        yield sequences
    finally:
        for sequence in sequences:
            sequence.cancel()
    with engine.exclusive():
        engine.drain()
        engine.scheduler.send_commands()  # which lets go of those that have ended


def _requests(model: Model, prompts: list[list[int]], new_tokens: list[int]) -> list[Request]:
    most = model._lowered.graph.most_positions or limits.SIZE
    requests = [Request(np.array(p), count) for p, count in zip(prompts, new_tokens, strict=True)]
    if any(request.max_length > most for request in requests):
        raise InputError(
            f"the first sequences would pass the model's {most:,} positions while they wait for "
            "the last to begin; ask for a smaller batch, or fewer tokens"
        )
    return requests


def _no_room(sequences: list[Sequence]) -> InputError:
    tokens = min(sequence.request.max_length for sequence in sequences)
    return InputError(
        f"{len(sequences)} sequences of {tokens:,} tokens do not fit in memory together; "
        "ask for a smaller batch, or fewer tokens"
    )


def _all_begun_s(sequences: list[Sequence]) -> float:
    return max(sequence.times_s[0] for sequence in sequences)


def _head_starts(sequences: list[Sequence]) -> list[int]:
    """The decoding steps that each has had by the time that all have their first token."""
    begun_s = _all_begun_s(sequences)
    return [bisect_right(sequence.times_s, begun_s) - 1 for sequence in sequences]


def _find_head_starts(model: Model, prompts: list[list[int]], new_tokens: int) -> list[int]:
    """From a run that stops once all decode, and that also loads the kernels.

    The scheduler never goes by a clock, so later runs have the same head starts.
    """
    engine = model._engine
    with submitted(engine, _requests(model, prompts, [new_tokens] * len(prompts))) as sequences:
        engine.run_until(
            lambda: (
                any(s.has_ended for s in sequences) or all(len(s.times_s) > 1 for s in sequences)
            )
        )
        if error := next((s.error for s in sequences if s.error), None):
            raise error
        if all(len(s.times_s) > 1 for s in sequences):
            return _head_starts(sequences)
        if engine.scheduler.residents.waiting:
            raise _no_room(sequences)
    return _find_head_starts(model, prompts, 2 * new_tokens)


def shared_steps(sequences: list[Sequence]) -> tuple[list[int], list[float]]:
    """The position of each in the first step in which all decode, and the times of such steps.

    The times begin with that of the step before. A step gives all its tokens the same time.
    """
    head_starts = _head_starts(sequences)
    times_s, *others = (s.times_s[n:] for s, n in zip(sequences, head_starts, strict=True))
    if len(times_s) < 2 or any(own != times_s for own in others):  # one was preempted
        raise _no_room(sequences)
    return [len(s.request.prompt) + n for s, n in zip(sequences, head_starts, strict=True)], times_s


def chosen_experts(engine: Engine, tokens: list[int], first: int) -> Array:
    """[positions from `first` on, choices], by teacher forcing."""
    bucket = engine.backend.bucket_for(len(tokens) - first)
    request = Request(np.array(tokens), 0, logits=Logits(first, bucket.chunks, bucket.name))
    with submitted(engine, [request]) as sequences:
        engine.finish(sequences)
    return np.concatenate(sequences[0].experts)


def count_distinct(lowered: Lowered, chosen: Array) -> dict[Value, float]:
    """Each route's mean number of distinct experts in a step, from [steps, rows, choices]."""
    starts = lowered.plan.choice_starts
    by_route = np.split(chosen, list(starts.values())[1:], axis=2)
    return {
        route: statistics.fmean(len(np.unique(step)) for step in own)
        for route, own in zip(starts, by_route, strict=True)
    }


def time_batch(model: Model, prompts: list[list[int]], new_tokens: int) -> Timing:
    """The prompts are of one length. The last to begin gets `new_tokens`."""
    if len(prompts) == 1:
        return timing_of(time_runs(model, prompts[0], new_tokens))
    engine, head_starts = model._engine, _find_head_starts(model, prompts, new_tokens)
    requests = _requests(model, prompts, [new_tokens + steps for steps in head_starts])
    runs_ms, first_tokens_ms = [], []
    for _ in range(RUNS):
        with submitted(engine, requests) as sequences:
            engine.finish(sequences)
        positions, times_s = shared_steps(sequences)
        steps = len(times_s) - 1
        runs_ms.append((times_s[-1] - times_s[0]) * 1e3 / steps)
        first_tokens_ms.append((times_s[0] - min(s.began_s for s in sequences)) * 1e3)
    experts = None
    if model._lowered.plan.choices:  # these runs are not timed
        chosen = [
            chosen_experts(engine, sequence.tokens[: first + steps], first)
            for sequence, first in zip(sequences, positions, strict=True)
        ]
        experts = count_distinct(model._lowered, np.stack(chosen, axis=1))
    return Timing(
        batch=len(prompts),
        prompt_tokens=len(prompts[0]),
        new_tokens=new_tokens,
        context_tokens=statistics.fmean(positions) + (steps - 1) / 2,
        runs_ms=runs_ms,
        first_token_ms=statistics.median(first_tokens_ms),
        experts=experts,
    )
