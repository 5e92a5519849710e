"""The GPU's planner and sampler, run on the host, behind the real CUDA backend and engine."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest

from mpkspec.device.open import open_backend
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Logits, NanError, Request
from mpkspec.ir.sampling import Sampling
from mpkspec.lower.pipeline import lower
from tests.engine.options import Lottery, assert_follows, requests_with_options, samplings
from tests.engine.scripts import new_tokens, take_step
from tests.fake_card import uncompiled
from tests.host_warps import SamplingCard

SMALL, LARGE = 5003, 263_169  # the second has more segments than there are workers, and one over
NAN_TOKEN = 1


@cache
def logits_after(vocabulary, token):
    """Flat or peaked, with ties, with whole segments ruled out, or rising with the id."""
    random = np.random.default_rng(token)
    logits = random.normal(0, (0.1, 1, 4)[token % 3], vocabulary).astype(np.float32)
    if token % 4 == 0:
        logits = np.round(logits)
    if token % 5 == 0:
        logits.sort()
    logits[1024 : 1024 + 2048 * (token % 7 == 0)] = -np.inf
    logits[NAN_TOKEN], logits[-2] = -np.inf, np.nan if token == NAN_TOKEN else logits[-2]
    return logits


@contextmanager
def engine_of(vocabulary, folders):
    spec = folders.mktemp("model") / "model.yaml"
    spec.write_text(
        f"model:\n  - x: {{op: embed, in: tokens, weight: table, rows: {vocabulary}, size: 1}}\n"
        f"  - logits: {{op: linear, in: x, weight: head, size: {vocabulary}}}\n"
    )
    card = SamplingCard(vocabulary, lambda token: logits_after(vocabulary, token), folders)
    with (
        mock.patch("mpkspec.emit.nvrtc.compile_cubin", uncompiled),
        mock.patch("mpkspec.device.cuda.support.compile_cubin", uncompiled),
        mock.patch("mpkspec.device.open.Device", lambda: card),
    ):
        backend = open_backend(lower(spec), "cuda")
    del backend.buckets["rows128"], backend.buckets["rows2048"]  # each would take seconds to build
    with closing(Engine(backend)) as engine:
        yield engine
    logits_after.cache_clear()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with engine_of(SMALL, tmp_path_factory) as own:
        yield own


def run(engine, requests):
    engine.finish(sequences := engine.submit(requests))
    check(engine, sequences)
    return sequences


def check(engine, sequences):
    for own in sequences:
        assert_follows(own, lambda at, t=own.tokens: logits_after(engine.backend.vocabulary, t[at]))


def with_grammar(seed=0, new_tokens=12, **more):
    sampling = Sampling(1.0, seed=seed, frequency_penalty=1)
    grammar = Lottery(SMALL, seed)
    return Request(np.array([2]), new_tokens, sampling=sampling, grammar=grammar, **more)


def test_every_option_in_steps_of_one_row(engine):
    for request in requests_with_options(SMALL, 44, prompt_tokens=3):
        run(engine, [request])


@pytest.mark.parametrize("count", [2, 15, 32])
def test_every_option_in_steps_that_mix_them(engine, count):
    run(engine, requests_with_options(SMALL, count, prompt_tokens=24))


@pytest.mark.parametrize("top_p", [1e-300, 0.05, 0.5, 0.9])
def test_top_p_alone(engine, top_p):
    hows = (Sampling(0.5 + n / 4, 0, top_p, seed=n) for n in range(6))
    run(engine, [Request(np.array([n + 2]), 12, sampling=how) for n, how in enumerate(hows)])


def test_a_large_vocabulary(tmp_path_factory):
    with engine_of(LARGE, tmp_path_factory) as engine:
        for n, how in enumerate([*samplings(LARGE)[4:8], Sampling(1.0, 0, 0.1)]):
            grammar = Lottery(LARGE, n) if n % 2 else None
            run(engine, [Request(np.array([n + 2]), 2, sampling=how, grammar=grammar, logprobs=20)])


def test_outputs_keep_their_logprobs_as_others_stop(engine):
    requests = [Request(np.array([n + 2]), 12, logprobs=2) for n in range(5)]
    firsts = [new_tokens(own) for own in run(engine, requests)]
    stopping = [
        replace(request, stop_tokens=frozenset({first[2 * n]}))
        for n, (request, first) in enumerate(zip(requests, firsts, strict=True))
    ]
    assert all(len(new_tokens(own)) < 12 for own in run(engine, stopping))


@pytest.mark.parametrize("new", [0, 3])
def test_a_nan_is_reported_through_any_mask_or_score(engine, new):
    prompt = np.array([2, NAN_TOKEN, 3][: 3 - bool(new)])
    request = Request(prompt, new, grammar=Lottery(SMALL), logprobs=20, scores_from=1)
    with pytest.raises(NanError, match="position 2"):
        engine.finish(engine.submit([request]))


def test_a_grammar_costs_no_launch(engine):
    card = engine.backend.cuda.first
    (sequence,) = engine.submit([with_grammar()])
    launches = len(card.launches)
    engine.finish([sequence])
    assert len(card.launches) == launches + 1


def test_a_caller_that_goes_away_leaves_no_step_waiting(engine):
    card = engine.backend.cuda.first
    given_up, sequences = card.given_up, engine.submit([with_grammar(n) for n in range(3)])
    while not all(sequence.has_ended for sequence in sequences):
        take_step(engine, sequences)
        card.synchronize()
    check(engine, sequences)
    assert card.given_up == given_up


def test_nor_does_one_that_gives_way_to_another_thread(engine):
    card, send = engine.backend.cuda.first, engine.scheduler.send_commands
    given_up, sequences = card.given_up, engine.submit([with_grammar()])
    with mock.patch.object(engine, "_asking", asking := set()):
        engine.scheduler.send_commands = lambda: (send(), asking.add("another"))
        engine._drive(lambda: False)
        del engine.scheduler.send_commands
    card.synchronize()
    engine.finish(sequences)
    assert card.given_up == given_up


def test_reading_logits_waits_for_no_step_that_waits_for_a_mask(engine):
    card, given_up = engine.backend.cuda.first, engine.backend.cuda.first.given_up
    forced = Request(np.arange(2, 9), 0, logits=Logits(0, 1, "rows32"))
    engine.finish(sequences := engine.submit([with_grammar(), forced]))
    check(engine, sequences[:1])
    expected = [logits_after(SMALL, token) for token in range(2, 9)]
    assert np.array_equal(np.concatenate(sequences[1].logits), expected)
    assert card.given_up == given_up


def test_steps_that_a_stalled_host_kept_waiting_are_run_again(engine):
    card, send = engine.backend.cuda.first, engine.scheduler.masks.send
    given_up, stall = card.given_up, lambda: (card.synchronize(), send())
    with mock.patch.object(engine.scheduler.masks, "send", stall):
        run(engine, [with_grammar(logprobs=1), replace(with_grammar(1), grammar=None)])
    assert card.given_up > given_up
