"""Rounds on a GPU: as accurate as its plain steps, whatever is drafted and whatever is accepted."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

import mpkspec
from mpkspec.engine.request import Request
from mpkspec.engine.speculation import Totals
from mpkspec.ir.bucket import DECODE
from mpkspec.ir.sampling import Sampling
from mpkspec.lower.pipeline import Lowered
from mpkspec.trace.file import load_trace
from tests import reference
from tests.engine.options import Lottery, adjusted
from tests.engine.scripts import new_tokens
from tests.engine.watch import commands_of
from tests.gpu.gate import GATE
from tests.gpu.loaded import memory_full_of
from tests.gpu.models import CASES, CONTEXT, DRAFTED, WITH_DRAFTERS
from tests.shapes import some_tokens
from tests.speculation.last_round import buffers_kept, last_rounds
from tests.speculation.oracle import always_drafting
from tests.speculation.references import GPU_PAIRS

_TOP = 5
_FEW_TOKENS = tuple((token, 30.0) for token in (3, 11, 200))  # so that lookups are often right
_SAMPLINGS = [
    Sampling(1.0, logit_bias=_FEW_TOKENS),
    Sampling(),
    Sampling(1.0, logit_bias=_FEW_TOKENS, frequency_penalty=0.2, min_p=0.01),
    Sampling(1.0, 40, 0.9),
]


class Pair(NamedTuple):
    model: mpkspec.Model
    on_cpu: mpkspec.Model  # with no drafter
    reference: object  # of a drafter with weights


def only_buckets(names):
    """The others would take long to compile."""
    every = Lowered.buckets
    return mock.patch.object(
        Lowered, "buckets", lambda *own: tuple(b for b in every(*own) if b.name in (*names, DECODE))
    )


@pytest.fixture(scope="module", params=DRAFTED)
def pair(request, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp("model")
    saved = GPU_PAIRS[request.param](folder) if request.param in WITH_DRAFTERS else None
    spec, weights = (saved.write_spec(), None) if saved else (case.write_spec(folder), "random")
    with ExitStack() as models:
        with only_buckets(case.buckets), buffers_kept() if saved else nullcontext():
            model = models.enter_context(mpkspec.load(spec, weights, "cuda", sms=case.sms))
            model._engine.backend.program("round32")
        always_drafting(model._engine)
        on_cpu = mpkspec.load(spec, weights, "cpu", draft="none", max_context=CONTEXT)
        models.enter_context(on_cpu)
        yield Pair(model, on_cpu, saved)


def requests_of(pair, lengths, count):
    random, vocabulary = np.random.default_rng(len(lengths)), pair.model._engine.backend.vocabulary
    return [
        Request(
            random.integers(vocabulary, size=length),
            count + n % 3,
            sampling=replace(_SAMPLINGS[n % 4], seed=n),
            grammar=Lottery(vocabulary, n) if n == 5 else None,
            logprobs=_TOP,
        )
        for n, length in enumerate(lengths)
    ]


def run(pair, requests):
    engine = pair.model._engine
    with memory_full_of(engine, 0xFF):
        engine.finish(sequences := engine.submit(requests))
    return sequences


def errors(pair, sequences):
    """Of each new token's log-probabilities; and the share of tokens that differ in float32."""
    found, others = [], []
    for sequence in sequences:
        request, tokens, first = sequence.request, sequence.tokens, len(sequence.request.prompt)
        logits = pair.on_cpu.logits(tokens, kind="rows2048")
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for at, own in enumerate(sequence.logprobs, first):
            found.append(np.mean([abs(value - logprobs[at - 1, t]) for t, value in own.top]))
            drawn = request.sampling.draw(adjusted(request, tokens[first:at], logits[at - 1]), at)
            others.append(drawn != tokens[at])
    return np.array(found), np.mean(others)


@pytest.mark.parametrize(
    ("lengths", "count", "bucket"),
    [
        ([1], 70, "round32"),
        ([600], 30, "round32"),
        ([9, 60], 30, "round32"),
        ([5, 61] * 6, 20, "round128"),
    ],
)
def test_rounds_are_as_accurate_as_plain_steps(pair, lengths, count, bucket):
    engine = pair.model._engine
    speculation = engine.scheduler.speculation
    bucket = bucket if bucket in engine.backend.buckets else "round32"
    with mock.patch.object(speculation, "rows", lambda _: {}):
        plain, _ = errors(pair, run(pair, requests_of(pair, lengths, count)))
    speculation.totals = totals = Totals()
    with mock.patch.object(engine.backend, "submit", engine.backend.submit):
        commands = commands_of(engine)
        sequences = run(pair, requests_of(pair, lengths, count))
    drafted, other_tokens = errors(pair, sequences)
    seen = f"{totals}\nplain {plain.round(3).tolist()}\ndrafted {drafted.round(3).tolist()}"
    print(f"{totals}, error {drafted.mean():.4f} against {plain.mean():.4f}")
    assert bucket in {command.bucket for command in commands}
    assert drafted.mean() <= 1.5 * plain.mean() and drafted.max() <= 4 * plain.max(), seen
    assert other_tokens <= 0.15, seen
    assert all(len(new_tokens(own)) == own.request.new_tokens for own in sequences)
    again = run(pair, requests_of(pair, lengths, count))
    assert [(s.tokens, s.logprobs) for s in again] == [(s.tokens, s.logprobs) for s in sequences]


def test_some_drafts_are_accepted_and_some_are_not(pair):
    pair.model._engine.scheduler.speculation.totals = totals = Totals()
    requests = requests_of(pair, [4, 7], 60)
    if pair.reference:  # which knows nothing of a bias, but has the same noise
        requests = [replace(own, sampling=Sampling(4.0, 40, 0.95, seed=1)) for own in requests]
    run(pair, requests)
    assert 0 < totals.accepted < totals.drafted, totals


def test_a_stop_token_ends_a_run(pair):
    (request,) = requests_of(pair, [4], 40)
    whole = new_tokens(run(pair, [request])[0])
    last = max(whole.index(token) for token in set(whole))
    (stopped,) = run(pair, [replace(request, stop_tokens=frozenset({whole[last]}))])
    assert new_tokens(stopped) == whole[: last + 1]


def test_forced_rounds_in_a_trace(pair, tmp_path):
    if pair.reference:
        pytest.skip("a trace needs the kernel of one row as well")
    backend = pair.model._engine.backend
    backend.force_tokens(3)
    try:
        result = pair.model.generate([1, 2], 61, ignore_eos=True, trace=tmp_path / "t.mpktrace")
    finally:
        backend.force_tokens(0)
    assert 20 <= result.rounds <= 26
    (rounds,) = (
        t for t in load_trace(tmp_path / "t.mpktrace").timelines if t.kind.name == "round32"
    )
    assert len(rounds.steps) >= 19


@pytest.mark.parametrize("lengths", [[1], [600], [1, 59, 130]])
def test_a_drafters_logits_pass_the_gate(pair, lengths):
    if not pair.reference:
        pytest.skip("a lookup has no logits")
    how, found = Sampling(4.0, seed=1), []  # so hot that many drafts agree
    prompts = [some_tokens(length + 1, 301)[:length] for length in lengths]
    for steps in 2, 4, 7:
        with memory_full_of(pair.model._engine, 0xFF):
            found += last_rounds(pair.model, prompts, how, steps)
    exact, rounded = (
        np.concatenate([pair.reference.logits(own.tokens, own.drafts, dtype) for own in found])
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = np.concatenate([own.logits for own in found])
    by_row = [round(reference.error(a[None], b[None]), 3) for a, b in zip(ours, exact, strict=True)]
    error, theirs = reference.error(ours, exact), reference.error(rounded, exact)
    print(f"error {error:.4f}, and bfloat16's {theirs:.4f}")
    assert error <= GATE * theirs, by_row
    for tokens, drafts, logits in found:
        assert drafts == [how.draw(own, at) for at, own in enumerate(logits, len(tokens))]
