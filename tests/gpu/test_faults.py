"""A GPU that hangs, is shared or is busy for long gives a right result or a clear error."""

import hashlib
import subprocess
import time

import numpy as np
import pytest

from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.engine.request import Request
from mpkspec.trace.file import load_trace
from mpkspec.trace.format import ENDED
from tests.gpu import workloads
from tests.gpu.injector import losing, task_of
from tests.gpu.loaded import memory_full_of, read_pages
from tests.gpu.models import on
from tests.gpu.test_memory import RUN

WRAP_S = 2**32 / 1e9  # of the timer's low word
PROMPT_LENGTHS = {"decode": [1], "rows32": [3, 4, 5], "rows128": [8] * 12, "rows2048": [25] * 12}


@pytest.mark.alone
@pytest.mark.parametrize("bucket", PROMPT_LENGTHS)
@on("dense", "gpt_oss", "two-ranks", "two-cards", "rtx3090")
def test_after_a_missed_deadline_the_next_requests_are_served(loaded, bucket):
    """A task keeps its signals, so loaders are stopped with full rings and in their own waits."""
    engine, program = loaded.engine, loaded.backend.program(bucket)
    requests = [Request(np.array(loaded.tokens(30)[:n]), 5) for n in PROMPT_LENGTHS[bucket]]
    expected = [sequence.tokens for sequence in workloads.together(requests)(engine)]
    signalling = np.unique(program.counted.signal_task)
    with losing(engine, bucket, signalling[len(signalling) // 2], "signalling"):
        sequences = engine.submit(requests)
        engine.run_until(lambda: all(sequence.has_ended for sequence in sequences))
    assert all(isinstance(sequence.error, DeadlineError) for sequence in sequences)
    assert [sequence.tokens for sequence in workloads.together(requests)(engine)] == expected


@pytest.mark.alone
@pytest.mark.parametrize("op", ["v_proj", "attention"])
@on("dense")
def test_a_task_with_jobs_names_the_producer_that_kept_its_signal(loaded, op):
    engine, program = loaded.engine, loaded.backend.program("rows128")
    task = task_of(program, op, 0, 0)
    with losing(engine, "rows128", task, "signalling"):
        (sequence,) = engine.submit([Request(np.array(loaded.tokens(100)), 1)])
        engine.run_until(lambda: sequence.has_ended)
    assert f"ended without signalling: {program.describe(task)}" in str(sequence.error)


@pytest.mark.alone
@on("dense", "two-ranks", "qwen3-8b-4-layers", quick=False)
def test_steps_repeat_while_another_process_shares_the_gpu(loaded):
    """Each switch delays loads from global memory, and the reads of tiles behind them."""
    one_row = workloads.teacher_forced(loaded.tokens(300), loaded.backend.buckets["decode"])
    batch = workloads.decoding_together(loaded.vocabulary, "rows128", 32, steps=48)

    def logits():
        sequences = [*one_row(loaded.engine), *batch(loaded.engine)]
        return np.concatenate([step for sequence in sequences for step in sequence.logits])

    expected = logits()
    other = [*RUN, loaded.spec, "--prompt-ids=1", "--temperature=1"]
    other += ["--max-context=500000", "--max-new-tokens=400000"]
    other += ["--tensor-parallel=2", "--share-gpu"] * bool(loaded.case.ranks)
    with subprocess.Popen(other, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(1)
            found = [logits() for _ in range(5)]
            assert process.poll() is None
        finally:
            process.kill()
    assert all(np.array_equal(own, expected) for own in found)


@pytest.mark.alone
@on("dense", quick=False)
def test_a_hundred_thousand_tokens_repeat_across_the_timers_wrap(loaded, tmp_path):
    """Every key and value is compared too, since a token hides most of its logits' bits."""

    def request(seed, trace):
        with memory_full_of(model._engine, 0):
            new = model.generate([seed], 20_000, temperature=1, seed=seed, trace=trace).token_ids
        cache = read_pages(model._engine)
        assert len(new) == 20_000 and cache.any()
        return new, hashlib.sha256(cache).digest()

    with loaded.load_afresh(deadline_s=2) as model:
        first, began = [request(0, None)], time.monotonic()  # which loads a kernel
        while len(first) < 5 or time.monotonic() - began < WRAP_S:
            first.append(request(len(first), None))
        traces = [tmp_path / "t", *[None] * (len(first) - 1)]
        assert [request(seed, trace) for seed, trace in enumerate(traces)] == first
    steps = max((timeline.steps for timeline in load_trace(tmp_path / "t").timelines), key=len)
    assert 0 < np.diff(steps.times[:, -1, ENDED]).max() < 1e9
