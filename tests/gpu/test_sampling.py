"""The device draws the tokens that ir/sampling.py does, which tests/test_sampling.py holds to the
exact distribution."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from mpkspec.engine.request import Request
from mpkspec.ir.sampling import Sampling
from tests.engine.scripts import new_tokens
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
