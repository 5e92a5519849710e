"""Calls from several threads, and from code that interrupts a step."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from mpkspec import RunError
from tests.engine.scripts import assert_nothing_leaks
from tests.engine.watch import before_each_step, commands_of

SAMPLED = {"temperature": 2, "seed": 1}
PATIENCE_S = 120


@pytest.fixture
def restless():
    """Threads then change places as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_calls_from_several_threads_share_steps(tiny):
    expected = [tiny.generate([n], 40, **SAMPLED).text for n in range(4)]
    commands, together = commands_of(tiny._engine), threading.Barrier(4, timeout=PATIENCE_S)

    def call(token):
        stream = tiny.stream([token], 40, **SAMPLED)
        together.wait()
        return "".join(stream)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4), timeout=PATIENCE_S)) == expected
    assert sum(command.steps for command in commands) == 40
    assert all(len(command.orders) == 4 for command in commands)


def test_an_unread_stream_blocks_nobody(tiny):
    unread = tiny.stream([1], 2_000, **SAMPLED)
    begun = next(unread)
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(tiny.generate, [2], 3).result(PATIENCE_S).token_ids) == 3
    assert tiny._engine.scheduler.steps < 100
    assert begun + next(unread) + next(unread) == tiny.generate([1], 3, **SAMPLED).text


def test_threads_that_generate_cancel_and_trace_at_random(tiny, restless, tmp_path):
    expected = [tiny.generate([n], 12, **SAMPLED).text for n in range(6)]
    logits = tiny.logits([1, 2, 3])

    def work(seed):
        draw = random.Random(seed)
        for _ in range(8):
            token, how = draw.randrange(6), draw.randrange(5)
            if how == 0:
                assert expected[token].startswith(next(tiny.stream([token], 500, **SAMPLED)))
            elif how == 1:
                assert tiny.logits([1, 2, 3]) == pytest.approx(logits, abs=1e-4)
            elif how == 2:
                assert tiny.generate([[token], [9]], 12, **SAMPLED)[0].text == expected[token]
            else:
                trace = tmp_path / f"{seed}.mpktrace" if how == 3 and seed < 2 else None
                assert tiny.generate([token], 12, trace=trace, **SAMPLED).text == expected[token]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6), timeout=PATIENCE_S))
    tiny.generate([1], 1)  # a step is what drops the cancelled
    assert_nothing_leaks(tiny._engine)


def test_closing_ends_the_calls_of_every_thread(tiny, restless):
    has_begun, closed = threading.Semaphore(0), []
    close = tiny._engine.backend.close
    tiny._engine.backend.close = lambda: (closed.append(True), close())

    def call(token):
        with pytest.raises(RunError, match="closed"), tiny.stream([token], 2_000) as stream:
            has_begun.release()
            list(stream)

    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(call, token) for token in range(3)]
        assert all(has_begun.acquire(timeout=PATIENCE_S) for _ in calls)
        for future in (*calls, *[pool.submit(tiny.close) for _ in range(3)]):
            future.result(PATIENCE_S)
    assert closed == [True]


def test_a_signal_handler_may_close_the_model_during_a_step(tiny):
    weights, had_weights = tiny._engine.backend.state.weights, []
    before_each_step(tiny._engine, lambda: (tiny.close(), had_weights.append(bool(weights))))
    with pytest.raises(RunError, match="closed"):
        tiny.generate([1], 9)
    assert had_weights == [True] and not weights


def test_a_signal_handler_that_would_wait_for_its_own_thread_is_refused(tiny):
    expected, other = tiny.generate([1], 3).token_ids, tiny.stream([2], 500)

    def handler():
        for call in (lambda: tiny.generate([1], 1), lambda: list(other)):
            with pytest.raises(RunError, match="signal handler"):
                call()
        before_each_step(tiny._engine, lambda: None)

    before_each_step(tiny._engine, handler)
    assert tiny.generate([1], 3).token_ids == expected
    assert other.generation.finish_reason == "cancelled"


def test_the_collector_may_cancel_a_stream_during_another_calls_step(tiny):
    expected, streams = tiny.generate([1], 70).token_ids, [tiny.stream([2], 2_000)]
    streams[0].itself, sequence = streams[0], streams[0]._completion.sequence
    before_each_step(tiny._engine, lambda: streams and (streams.clear(), gc.collect()))
    assert tiny.generate([1], 70).token_ids == expected
    assert sequence.has_ended and len(sequence.tokens) < 70


def test_a_traced_call_cannot_start_another_trace(tiny, tmp_path):
    def nested(_):
        with suppress(RunError):
            tiny.generate([1], 1, trace=tmp_path / "inner")

    tiny.generate([1], 2, on_text=nested, trace=tmp_path / "outer")
    assert [path.name for path in tmp_path.glob("*er")] == ["outer"]
