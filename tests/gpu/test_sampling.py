"""The device draws the tokens that ir/sampling.py does, which tests/test_sampling.py holds to the
exact distribution."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from mpkspec.engine.request import Request
from mpkspec.ir.sampling import Sampling
from tests.engine.options import Lottery, assert_follows, assert_logprobs, requests_with_options
from tests.engine.scripts import new_tokens, take_step
from tests.gpu import gate
from tests.gpu.models import fixed_logits, on
from tests.gpu.workloads import together

SAMPLERS = ("sample-5", "sample-1025", "sample-50257", "sample-151936")
SAMPLINGS = [
    Sampling(),
    Sampling(1.0),
    Sampling(0.7, 50, 0.9, seed=(1 << 63) + 5),
    Sampling(1.0, 1),
    Sampling(2.0, 3000, seed=1),
    Sampling(1.0, 10**9, 0.5, seed=2),
    Sampling(1.3, 0, 1e-300),
    Sampling(1e-6, seed=3),
    Sampling(1e6, 5, seed=4),
    Sampling(0.9, 0, 0.8, seed=5),
    Sampling(50.0, 0, 0.3, seed=6),
]


def assert_draws_as_numpy(loaded, requests):
    run, logits = gate.run_once(loaded.engine, together(requests)), fixed_logits(loaded.vocabulary)
    for sequence in run.sequences:
        request = sequence.request
        positions = range(len(request.prompt), request.max_length)
        expected = [request.sampling.draw(logits, position) for position in positions]
        assert new_tokens(sequence) == expected, request.sampling
    return run


@on(*SAMPLERS)
def test_in_steps_of_one_row(loaded):
    for sampling in SAMPLINGS:
        run = assert_draws_as_numpy(loaded, [Request(np.array([2]), 60, sampling=sampling)])
        assert {step.bucket for step in run.steps} == {"decode"}


@pytest.mark.parametrize(("bucket", "count"), [("rows32", 10), ("rows128", 60)])
@on(*SAMPLERS)
def test_in_steps_of_many_rows(loaded, bucket, count):
    """Each row has its own settings and position, and they end at different steps."""
    requests = [
        Request(np.arange(1 + n % 2), 3 + n % 4, sampling=replace(how, seed=how.seed + n))
        for n, how in zip(range(count), itertools.cycle(SAMPLINGS))
    ]
    assert gate.Step(bucket, [1] * count) in assert_draws_as_numpy(loaded, requests).steps


@on("dense", "gpt_oss")
def test_with_more_outputs_than_sms(loaded):
    """From a model's own logits, so each token need only be one that rounding could give."""
    random = np.random.default_rng(0)
    requests = [
        Request(random.integers(loaded.vocabulary, size=2), 4, sampling=replace(how, seed=n))
        for n, how in zip(range(256), itertools.cycle(SAMPLINGS[:6]))
    ]
    run = gate.run_twice(loaded.engine, together(requests))
    assert gate.Step("rows2048", [1] * 256) in run.steps
    gate.Comparison(run, loaded.reference)


@on("dense")
def test_a_seed_gives_the_same_text_streamed_or_not(model):
    options = {"top_k": 50, "top_p": 0.9, "seed": 7}
    text = model.generate([1, 2, 3], 40, **options).text
    assert "".join(model.stream([1, 2, 3], 40, **options)) == text
    assert model.generate([1, 2, 3], 40, **options | {"seed": 8}).text != text


def assert_options_hold(loaded, requests):
    run, logits = gate.run_once(loaded.engine, together(requests)), fixed_logits(loaded.vocabulary)
    for sequence in run.sequences:
        assert_follows(sequence, lambda _: logits)
    return {step.bucket for step in run.steps}


@on(*SAMPLERS)
def test_options_in_steps_of_one_row(loaded):
    for request in requests_with_options(loaded.vocabulary, 22, prompt_tokens=2):
        assert_options_hold(loaded, [request])


@pytest.mark.parametrize(("bucket", "count"), [("rows32", 14), ("rows128", 50)])
@on(*SAMPLERS)
def test_options_in_steps_of_many_rows(loaded, bucket, count):
    requests = requests_with_options(loaded.vocabulary, count, new_tokens=3, prompt_tokens=2)
    assert bucket in assert_options_hold(loaded, requests)


def assert_logprobs_are_of_its_logits(loaded, sequence):
    """Those of another bucket, which differ by bfloat16's rounding."""
    request, tokens, prompt = sequence.request, sequence.tokens, len(sequence.request.prompt)
    logits, _ = loaded.engine.teacher_force(np.array(tokens), "rows128")
    for at, own in enumerate(sequence.scores + sequence.logprobs, request.scores_from or prompt):
        assert_logprobs(own, tokens[at], request.logprobs or 0, logits[at - 1], 0.2 * logits.std())


@on("dense", "two-ranks")
def test_options_with_more_outputs_than_sms_repeat(loaded):
    def workload(engine):
        return together(requests_with_options(loaded.vocabulary, 200, prompt_tokens=9))(engine)

    first, second = (gate.run_once(loaded.engine, workload, byte) for byte in (0xFF, 0))
    for one, other in zip(first.sequences, second.sequences, strict=True):
        assert (one.tokens, one.logprobs, one.scores) == (
            other.tokens,
            other.logprobs,
            other.scores,
        )
        new, grammar = new_tokens(one), one.request.grammar
        for count, token in enumerate(new if grammar else ()):
            assert (allowed := grammar.tokens(new[:count])) is None or allowed[token]
    for sequence in first.sequences[:20]:
        assert_logprobs_are_of_its_logits(loaded, sequence)


def with_grammar(loaded):
    how, grammar = Sampling(1.0, 0, 0.9, presence_penalty=2), Lottery(loaded.vocabulary)
    return Request(np.array([2]), 40, sampling=how, grammar=grammar, logprobs=5)


@on("dense", "two-ranks")
def test_a_grammar_in_steps_of_one_row_gets_what_its_logits_give(loaded):
    (sequence,) = together([with_grammar(loaded)])(loaded.engine)
    logits, _ = loaded.engine.teacher_force(np.array(sequence.tokens), "decode")
    assert_follows(sequence, logits.__getitem__)


@on("dense", "two-ranks")
def test_a_stream_with_a_grammar_may_go_unread_and_its_host_may_stall(loaded):
    engine, backend, masks = loaded.engine, loaded.backend, loaded.engine.scheduler.masks
    (expected,), send = together([with_grammar(loaded)])(engine), masks.send
    sequences = engine.submit([with_grammar(loaded)])

    def stall():
        backend.cuda.synchronize()
        send()

    with (
        mock.patch.object(backend.launcher, "deadline_s", 1.0),
        mock.patch.object(backend, "reset", wraps=backend.reset) as reset,
    ):
        for _ in range(10):
            take_step(engine, sequences)
            backend.cuda.synchronize()
        assert not reset.called
        with mock.patch.object(masks, "send", stall):
            take_step(engine, sequences), take_step(engine, sequences)
        engine.finish(sequences)
    assert reset.called
    assert (sequences[0].tokens, sequences[0].logprobs) == (expected.tokens, expected.logprobs)
