"""Runs a load on a model, times its step, and picks that step out of a trace."""

import statistics
from contextlib import nullcontext
from itertools import count
from typing import NamedTuple
from unittest import mock

import numpy as np

from mpkspec.engine.request import Request
from mpkspec.ir.bucket import LONG, ROUNDS
from mpkspec.tools.bench.batch import submitted
from mpkspec.tools.bench.rounds import every_round_drafting
from mpkspec.trace.format import ENDED, READY
from mpkspec.trace.log import OUTPUTS, POSITION, ROWS

TIMED_STEPS, SPAN_STEPS, TRACED_STEPS = 28, 8, 4
ACCEPTED = 3  # tokens in each round
_MOST_KEPT_RECORDS = 20_000  # of a load's tasks, unless one step has more
_SEEDS = count()  # no prompt comes twice, so none is found in a prefix cache


class Load(NamedTuple):
    """Prompts that arrive together, and which of their steps is meant."""

    step: str  # "decode", "round", "prompt" (its last step) or "mixed" (the first such)
    sequences: int = 1
    prompt_tokens: int = 240

    @property
    def is_steady(self):
        return self.step in ("decode", "round")

    @property
    def runs_one_row(self):
        return self.step == "decode" and self.sequences == 1

    @property
    def label(self):
        if self.step == "prompt":
            return f"prompt of {self.prompt_tokens:,}"
        if self.step == "mixed":
            return "mixed step"
        rounds = "round, " * (self.step == "round")
        return f"{rounds}batch {self.sequences}, context {self.prompt_tokens:,}"

    def is_meant(self, bucket, chunks):
        if (bucket in ROUNDS) != (self.step == "round"):
            return False
        decodes = (chunks[:, ROWS] == 1) & (chunks[:, OUTPUTS] == 1)
        if self.step == "mixed":
            return decodes.any() and not decodes.all()
        if self.step == "prompt":
            return chunks[:, [POSITION, ROWS]].sum() == self.prompt_tokens
        return len(chunks) == self.sequences and chunks[:, POSITION].min() >= self.prompt_tokens


def _without_long(scheduler):
    """A long prompt would have the kernel for a long context compiled, in case it goes on alone."""
    usual = scheduler._buckets_for
    return mock.patch.object(
        scheduler, "_buckets_for", lambda requests: [b for b in usual(requests) if b != LONG]
    )


def _run(model, load, new_tokens, until=None):
    """Gives each sequence's times."""
    shape = load.sequences, load.prompt_tokens
    prompts = np.random.default_rng(next(_SEEDS)).integers(
        model._lowered.graph.vocabulary, size=shape
    )
    requests = [Request(*own) for own in zip(prompts, new_tokens, strict=True)]
    with (
        every_round_drafting(model, ACCEPTED) if load.step == "round" else nullcontext(),
        nullcontext() if load.runs_one_row else _without_long(model._engine.scheduler),
        submitted(model._engine, requests) as sequences,
    ):
        if until:
            model._engine.run_until(lambda: any(s.has_ended for s in sequences) or until(sequences))
        else:
            model._engine.finish(sequences)
        if error := next((s.error for s in sequences if s.error), None):
            raise error
        return [list(sequence.times_s) for sequence in sequences]


def time_untraced(model, load):
    """Gives a steady step in ms, and the tokens that keep the sequences together in a trace."""
    if not load.is_steady:
        _run(model, load, new_tokens := [4 if load.step == "mixed" else 1] * load.sequences)
        return None, new_tokens
    in_a_step = ACCEPTED if load.step == "round" else 1
    wanted = TIMED_STEPS * in_a_step
    most = [wanted + 2 * in_a_step * (load.sequences + 8)] * load.sequences
    times = _run(model, load, most, lambda all_: all(len(s.times_s) > wanted for s in all_))
    last = max(times, key=lambda own: own[0])
    steps_s = np.array(last[1:wanted:in_a_step])
    ms = statistics.median(steps_s[SPAN_STEPS:] - steps_s[:-SPAN_STEPS]) * 1e3 / SPAN_STEPS
    head_starts = [sum(at <= last[0] for at in own) for own in times]
    spare = model._lowered.drafter.tokens if load.step == "round" else 0  # for whole rounds
    return float(ms), [tokens + TRACED_STEPS * in_a_step + spare for tokens in head_starts]


def _steps_of(recorder, load, requests):
    """Its bucket, and the traced steps that are meant."""
    found = [
        (step.number, bucket, step)
        for bucket, kept in recorder._kept.items()
        for step in kept.timed
        if step.chunks[0, 0] in requests and load.is_meant(bucket, step.chunks)
    ]
    if not found:
        return None
    (_, bucket, first), *others = sorted(found, key=lambda own: own[0])
    rows = first.chunks[:, ROWS].sum()
    alike = [
        step for _, own, step in others if own == bucket and step.chunks[:, ROWS].sum() == rows
    ]
    if not (load.is_steady and alike):
        return bucket, [first]
    return bucket, alike[: max(1, _MOST_KEPT_RECORDS // len(first.times))]


def _turn(load):
    """A bucket keeps only its latest steps, so the loads that pass through others go first."""
    return not load.is_steady, -load.sequences * load.prompt_tokens


def record(model, new_tokens):
    """`new_tokens` is by load. Gives the recorder, and each load's bucket and steps."""
    requests = {}
    with model._engine.tracing() as recorder:
        for load in sorted(new_tokens, key=_turn):
            before = {event[0] for event in recorder._events}
            _run(model, load, new_tokens[load])
            requests[load] = {event[0] for event in recorder._events} - before
    return recorder, {load: _steps_of(recorder, load, requests[load]) for load in new_tokens}


def op_ends_ns(recorder, bucket, step):
    """When each op's last task ended, from the step's start."""
    ends = np.zeros(len((program := recorder._kernels[bucket].program).plan.ops), np.int64)
    np.maximum.at(ends, program.tasks.op, step.times[:, ENDED] - step.times[:, READY].min())
    return ends


def trace_of(recorder, numbers):
    """Of those steps alone."""
    for kept in recorder._kept.values():
        timed = [step for step in kept.timed if step.number in numbers]
        counted = [
            own for own in zip(kept.counted, kept.host_ns, strict=True) if own[0][0] in numbers
        ]
        kept.timed, kept.counted, kept.host_ns = (
            timed,
            *([own[n] for own in counted] for n in (0, 1)),
        )
    first, *others = recorder._kinds
    recorder._kinds = [first, *(kind for kind in others if recorder._kept[kind.name].timed)]
    recorder._events.clear()
    return recorder.finish()
