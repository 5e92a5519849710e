"""Requests that fail, steps that fail, and Ctrl-C."""

import inspect
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mpkspec
from mpkspec import InputError, RunError
from mpkspec.engine.request import Logits, NanError, Request
from mpkspec.ir.layout import PAGE_TOKENS
from tests.engine.scripts import (
    assert_nothing_leaks,
    make_script,
    make_sharing_script,
    new_tokens,
    run_alone,
    run_script,
    take_step,
)
from tests.engine.test_scheduling import first_turn, next_turn, run_together
from tests.engine.watch import VOCABULARY, assert_as_alone, before_each_step, request_of

PACKAGE = Path(mpkspec.__file__).parent
INTERRUPTED = tuple(
    str(PACKAGE / name)
    for name in ("engine", "device/backend.py", "device/commands.py", "device/numpy/backend.py")
)


def raise_once(engine, error):
    errors = [error]

    def maybe_raise():
        if errors:
            raise errors.pop()

    before_each_step(engine, maybe_raise)


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_nan_logits_end_only_their_own_request_and_spoil_no_page(open_engine, name):
    engine = open_engine(name, scarce=True)
    requests = [request_of(length, 6, seed) for seed, length in enumerate((9, 30, 5, 70, 20))]
    used = {token for request in requests for token in run_alone(engine, request).tokens}
    spoilt = min(set(range(1, VOCABULARY)) - used)
    (table,) = (w for t, w in engine.backend.state.weights.items() if "embed" in t.name)
    table[0][spoilt] = np.nan
    requests.insert(1, Request(np.array([spoilt] * (PAGE_TOKENS - 9)), 6))
    first, failed, *rest = run_together(engine, requests)
    assert isinstance(failed.error, NanError) and not new_tokens(failed)
    assert_nothing_leaks(engine)
    assert_as_alone(engine, [first, *rest])


def test_a_request_that_is_too_long_fails_alone(open_engine):
    engine = open_engine("dense", scarce=True)
    first, failed, last = run_together(engine, [request_of(n, 7) for n in (250, 251, 3)])
    assert isinstance(failed.error, InputError) and "258 tokens" in str(failed.error)
    assert "`--cache-gb` allows" in str(failed.error)
    assert_as_alone(engine, [first, last])


@pytest.mark.parametrize("error", [RunError("a deadline has passed"), MemoryError()])
def test_after_a_failed_step_the_running_get_its_error_and_the_next_is_served(open_engine, error):
    engine = open_engine("dense", scarce=True)
    (kept,) = run_together(engine, [first_turn(9, 2)])
    *running, waiting = sequences = engine.submit([request_of(n, 9) for n in (3, 4, 200)])
    take_step(engine, sequences)
    engine.backend.state.pages.data[:] = np.nan
    raise_once(engine, error)
    take_step(engine, sequences)
    assert [sequence.error for sequence in sequences] == [error, error, None]
    assert [len(new_tokens(sequence)) for sequence in running] == [1, 1]
    engine.finish([waiting])
    assert_as_alone(engine, [waiting, *run_together(engine, [next_turn(kept)])])
    assert_nothing_leaks(engine)


def test_a_failed_step_leaves_no_kept_page_to_be_trusted(open_engine):
    engine = open_engine("dense")
    (kept,) = run_together(engine, [first_turn(9, 2)])
    raise_once(engine, RunError("broken"))
    assert run_alone(engine, request_of(3, 3)).error
    engine.backend.state.pages.data[:] = np.nan
    assert_as_alone(engine, run_together(engine, [next_turn(kept)]))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), TimeoutError("from a signal handler")])
def test_an_interruption_reaches_the_caller_and_keeps_the_cache(open_engine, error):
    engine = open_engine("dense")
    (sequence,) = engine.submit([first_turn(PAGE_TOKENS + 9, 90)])
    engine.run_until(lambda: len(new_tokens(sequence)) == 3)
    raise_once(engine, error)
    with pytest.raises(type(error)):
        engine.finish([sequence])
    (second,) = run_together(engine, [next_turn(sequence, 70)])
    assert second.reused_tokens == len(sequence.tokens) - 1
    assert_as_alone(engine, [sequence, second])


class CtrlC:
    """Strikes where Python looks for signals: as a function begins, and as a call returns."""

    def __init__(self, seed):
        self.random, self.struck, self.passed = random.Random(seed), Counter(), set()

    def strike(self, frame, event, _):
        code, caller = frame.f_code, frame.f_back if event == "return" else frame
        is_signal_seen = event in ("call", "return", "c_return")
        is_generator = code.co_flags & inspect.CO_GENERATOR and event != "c_return"
        if is_generator or not is_signal_seen or caller is None:
            return
        if not caller.f_code.co_filename.startswith(INTERRUPTED):
            return
        self.passed.add(place := (caller.f_code, caller.f_lasti))
        if self.random.random() < (0.3, 0.02, 0.002, 0)[self.struck[place]]:
            self.struck[place] += 1
            raise KeyboardInterrupt

    def step(self, engine, sequences):
        before = sys.getprofile()
        while True:
            try:
                sys.setprofile(self.strike)
                return take_step(engine, sequences)
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(before)


@pytest.mark.parametrize("name", ["dense", "windowed"])
def test_ctrl_c_at_any_point_of_a_step_loses_no_request(open_engine, name):
    engine, ctrl_c = open_engine(name, scarce=True), CtrlC(0)
    script = make_script(4, VOCABULARY, engine.backend.buckets.values(), count=14)
    sequences = run_script(engine, script, step=ctrl_c.step)
    sequences += run_script(engine, make_sharing_script(4, VOCABULARY, "rows32"), step=ctrl_c.step)
    assert len(ctrl_c.struck) > 0.9 * len(ctrl_c.passed) > 250
    assert_nothing_leaks(engine)
    with ThreadPoolExecutor(1) as pool:  # which would wait for ever, if the engine were held
        pool.submit(assert_as_alone, engine, sequences).result(120)


def test_ctrl_c_while_one_is_preempted(open_engine, monkeypatch):
    engine = open_engine("dense", scarce=True)
    pool = engine.scheduler.pool

    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    sequences = engine.submit([request_of(60, 80, 1), request_of(60, 80, 2)])
    monkeypatch.setattr(pool, "release", interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.run_until(lambda: sequences[0].has_ended)
    assert not any(sequence.has_ended for sequence in sequences)
    engine.run_until(lambda: sequences[1].has_ended)
    assert_as_alone(engine, sequences)


def test_a_wait_that_nothing_could_end_is_an_error(open_engine):
    engine = open_engine("dense")
    assert engine.submit([]) == []
    with pytest.raises(RunError, match="no request left"):
        engine.run_until(lambda: False)
    engine.scheduler.residents.most_running = 0
    assert "can find no step" in str(run_alone(engine, request_of(1, 1)).error)


def test_with_no_room_for_the_largest_bucket_a_preempted_sequence_goes_in_pieces(card, tiny_spec):
    with mpkspec.load(tiny_spec, "random", "cuda", cache_gb=1) as model:
        engine = model._engine
        engine.backend.cache_bytes = 6 * engine.backend.page_bytes
        engine.backend._has_room_for = lambda bucket: False
        sequences = run_together(engine, [request_of(2, 300)] * 2)
        assert [new_tokens(sequence) for sequence in sequences] == [[1] * 300] * 2
        assert "rows2048" not in engine.backend.buckets


def test_logits_from_a_bucket_that_has_no_room_fail_alone(card, tiny_spec):
    with mpkspec.load(tiny_spec, "random", "cuda") as model:
        model._engine.backend._has_room_for = lambda bucket: False
        wide = Request(np.arange(5), 0, logits=Logits(0, 5, "rows2048"))
        other, failed = run_together(model._engine, [request_of(2, 3), wide])
        assert new_tokens(other) == [1, 1, 1] and "no room" in str(failed.error)
