"""The host's side of faults on a GPU, over a stand-in for the driver."""

import itertools
from functools import partial

import numpy as np
import pytest
from cuda.bindings import driver

import mpkspec
from mpkspec.device.commands import Command
from mpkspec.device.cuda.trace_buffer import _unwrap
from tests.test_ranks import stand_in


def test_running_out_of_memory_at_any_allocation_leaves_the_model_usable(card, tiny_spec):
    allocate, calls = card.allocate, itertools.count()

    def fail_once(failing, size_bytes):
        if next(calls) == failing:
            raise mpkspec.RunError("out of memory")
        return allocate(size_bytes)

    for failing in itertools.count():
        card.allocate = allocate
        with mpkspec.load(tiny_spec, device="cuda") as model:
            card.allocate, calls = partial(fail_once, failing), itertools.count()
            try:
                model.generate([1] * 200, 3)
                break
            except mpkspec.RunError as error:
                assert str(error) == "out of memory"
            assert model.generate([1] * 200, 3).token_ids == [1, 1, 1]
    assert failing > 8


def test_memory_that_counts_as_free_may_still_be_refused(card, tiny_spec):
    full = stand_in(cuMemAlloc=(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0))
    with mpkspec.load(tiny_spec, device="cuda") as model:
        model.generate([1, 2], 2)
        card.allocate = full.allocate
        with pytest.raises(mpkspec.InputError, match=r"the logits would take .* is full"):
            model.logits([1, 2])


@pytest.mark.parametrize(
    ("status", "words"),
    [
        ("OUT_OF_MEMORY", "the GPU is out of memory"),
        ("DEVICE_UNAVAILABLE", "another process"),
        ("COOPERATIVE_LAUNCH_TOO_LARGE", "--sms"),
    ],
)
def test_the_driver_is_put_in_words(status, words):
    device = stand_in(cuMemAlloc=(getattr(driver.CUresult, f"CUDA_ERROR_{status}"), 0))
    with pytest.raises(mpkspec.RunError, match=f"{status}.*{words}"):
        device.allocate(1)


def test_stamps_on_both_sides_of_the_timers_wrap():
    times = np.array([7 << 32, 7 << 32, 0, 7 << 32]) + np.array([-900, -100, 40, 300])
    assert np.array_equal(_unwrap(times.astype(np.uint32), np.array([times[-1] + 50])), times)


def test_a_launch_under_a_watchdog_takes_fewer_steps_as_the_cache_grows(card, tiny_spec):
    card.has_watchdog, steps = True, []
    with mpkspec.load(tiny_spec, device="cuda", sms=1) as model:
        backend = model._engine.backend
        for tokens in (64, 100_000):
            backend.reserve(1, tokens)
            steps.append(backend._steps_a_launch(Command("decode", 1)))
    cache_bytes = 100_000 * 2 * 2 * 32 * 2  # layers, K and V, columns, bfloat16
    assert steps[0] > steps[1] > 0 and steps[1] * cache_bytes <= 0.4 * 10e9  # 0.4 s of a slow SM
