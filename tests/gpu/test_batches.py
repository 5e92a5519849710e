"""Requests that join, end and are cancelled while others run on."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from mpkspec import InputError
from mpkspec.engine.request import NanError, Request
from mpkspec.ir.sampling import Sampling
from tests.engine import scripts
from tests.engine.scripts import new_tokens
from tests.gpu import gate
from tests.gpu.loaded import Loaded
from tests.gpu.models import NAN_TOKEN, on
from tests.gpu.workloads import ragged_requests, together


def assert_scripts_hold_the_gate(loaded):
    def workload(engine):
        buckets = list(engine.backend.buckets.values())
        played = (scripts.make_script(seed, loaded.vocabulary, buckets, 40) for seed in range(4))
        return [sequence for script in played for sequence in scripts.run_script(engine, script)]

    run = gate.run_once(loaded.engine, workload)
    scripts.assert_nothing_leaks(loaded.engine)
    assert gate.Comparison(run, loaded.reference).ratio() <= gate.GATE
    return run


@on("dense", "gpt_oss", "two-ranks")
def test_pages_from_the_prefix_cache(loaded):
    """Of sequences that run beside it, and of those that have ended."""
    script = scripts.make_sharing_script(0, loaded.vocabulary, "rows32", 24, longest=600)
    run = gate.run_once(loaded.engine, lambda engine: scripts.run_script(engine, script))
    scripts.assert_nothing_leaks(loaded.engine)
    assert sum(sequence.reused_tokens > 0 for sequence in run.sequences) > 12
    assert gate.Comparison(run, loaded.reference).ratio() <= gate.GATE


@on("dense", "gemma2", "gpt_oss", "mixtral", "fp8", "two-ranks", "four-ranks", "rtx3090")
def test_scripts(loaded):
    run = assert_scripts_hold_the_gate(loaded)
    assert any(sequence.reused_tokens for sequence in run.sequences)


@on("dense", "gemma2", "two-ranks")
def test_scripts_with_too_few_pages(loaded, monkeypatch):
    """Not with experts: a sequence that is computed again may choose others at a near tie."""
    cache_gb, preempted = scripts.scarce_cache_gb(loaded.engine), []
    with closing(Loaded(loaded.case, loaded.folder, loaded.gpu, cache_gb)) as scarce:
        residents = scarce.engine.scheduler.residents
        preempt = residents.preempt_youngest
        monkeypatch.setattr(residents, "preempt_youngest", lambda: preempted.append(preempt()))
        assert_scripts_hold_the_gate(scarce)
        # Each is admitted with pages to spare for only 64 new tokens, and needs more.
        requests = [replace(r, new_tokens=200) for r in ragged_requests(loaded.vocabulary, 30)]
        run = gate.run_once(scarce.engine, together([r for r in requests if r.max_length <= 256]))
        gate.Comparison(run, scarce.reference)
    assert preempted


@on("dense", quick=False)
def test_a_thousand_ragged_requests(loaded):
    stop_tokens = frozenset(range(0, loaded.vocabulary, 50))
    workload = together(ragged_requests(loaded.vocabulary, 1000, stop_tokens=stop_tokens))
    first, owned = gate.run_once(loaded.engine, workload), len(loaded.backend.cuda.first._owned)
    scripts.assert_nothing_leaks(loaded.engine)
    assert max(len(step.chunks) for step in first.steps) > 200
    for sequence in first.sequences:
        new = new_tokens(sequence)
        assert stop_tokens.isdisjoint(new[:-1])
        assert len(new) == sequence.request.new_tokens or new[-1] in stop_tokens
    gate.Comparison(first, loaded.reference)
    again = gate.run_once(loaded.engine, workload, 0)
    assert [s.tokens for s in again.sequences] == [s.tokens for s in first.sequences]
    assert len(loaded.backend.cuda.first._owned) <= owned + len(loaded.backend.kernels)


@on("dense", "gpt_oss", "two-ranks")
def test_a_sampled_batch_draws_as_a_sequence_alone_does(loaded):
    """With a flat distribution the noise decides, and rounding does not."""
    seeds = (Sampling(1e6, seed=(1 << 63) + i) for i in range(40))
    requests = [replace(r, sampling=next(seeds)) for r in ragged_requests(loaded.vocabulary, 40)]
    alone = [scripts.run_alone(loaded.engine, request).tokens for request in requests]
    assert [sequence.tokens for sequence in together(requests)(loaded.engine)] == alone


def run_to_their_ends(engine, requests):
    sequences = engine.submit(requests)
    engine.run_until(lambda: all(sequence.has_ended for sequence in sequences))
    return sequences


@on("dense")
def test_a_request_that_cannot_fit_fails_alone(loaded, monkeypatch):
    requests = ragged_requests(loaded.vocabulary, 9)
    expected = [sequence.tokens for sequence in together(requests)(loaded.engine)]
    requests.insert(3, Request(np.array([1]), 16_000_000))
    monkeypatch.setattr(loaded.backend.cuda, "free_bytes", lambda: 10**9)
    found = run_to_their_ends(loaded.engine, requests)
    error = found.pop(3).error
    assert isinstance(error, InputError) and "would take 32.77 GB, but" in str(error)
    assert [sequence.tokens for sequence in found] == expected


@pytest.mark.parametrize("others", [0, 5, 40])
@on("last-id-wins")
def test_a_request_whose_logits_are_nan_fails_alone(loaded, others):
    """The others' logits are all negative, and the last id wins."""
    prompts = [[0]] * (others // 2) + [[NAN_TOKEN]] + [[1, 2]] * (others - others // 2)
    found = run_to_their_ends(loaded.engine, [Request(np.array(own), 3) for own in prompts])
    assert isinstance(found.pop(others // 2).error, NanError)
    assert [new_tokens(sequence) for sequence in found] == [[50256] * 3] * others
    assert loaded.model.generate([0], 3).token_ids == [50256] * 3
