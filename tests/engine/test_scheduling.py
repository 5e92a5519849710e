"""Steps, slots and pages, in cases made by hand."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import mpkspec
from mpkspec.engine.request import Logits, Request, Turns
from mpkspec.ir.layout import MAX_SEQUENCES, PAGE_TOKENS
from mpkspec.ir.step_tables import COMMAND_STEPS
from tests.engine.scripts import assert_nothing_leaks, new_tokens, run_alone, take_step
from tests.engine.watch import (
    assert_as_alone,
    before_each_step,
    commands_of,
    events_of,
    request_of,
)


def run_together(engine, requests):
    sequences = engine.submit(requests)
    engine.run_until(lambda: all(sequence.has_ended for sequence in sequences))
    return sequences


def first_turn(prompt_tokens, new_tokens, seed=0):
    return request_of(prompt_tokens, new_tokens, seed, shares_prefix=True, conversation=Turns())


def next_turn(earlier, new_tokens=4):
    prompt = np.array([*earlier.tokens, 7, 8])
    return replace(earlier.request, prompt=prompt, new_tokens=new_tokens, stop_tokens=frozenset())


def test_prompts_join_a_step_in_which_another_sequence_decodes(open_engine):
    engine = open_engine("dense")
    commands, (first,) = commands_of(engine), engine.submit([request_of(3, 5 * COMMAND_STEPS)])
    take_step(engine, [first])
    later = run_together(engine, [request_of(40, 2, 1), request_of(9, 2, 2)])
    assert not first.has_ended
    assert [1, 40, 9] in [[order.rows for order in command.orders] for command in commands]
    engine.run_until(lambda: first.has_ended)
    assert_as_alone(engine, [first, *later])


def test_256_sequences_share_a_step_and_more_wait(open_engine):
    engine = open_engine("dense")
    commands = commands_of(engine)
    sequences = run_together(engine, [request_of(1 + n % 3, 2 + n % 2, n) for n in range(270)])
    assert max(len(command.orders) for command in commands) == MAX_SEQUENCES
    assert len(commands) < 12
    assert_nothing_leaks(engine)
    assert_as_alone(engine, [*sequences[::9], *sequences[250:]])


def test_a_long_request_behind_256_short_ones_has_its_pages(card, tiny_spec):
    with mpkspec.load(tiny_spec, "random", "cuda", max_context=1 << 20) as model:
        engine, tokens = model._engine, (MAX_SEQUENCES + 9) * PAGE_TOKENS
        asked, reserve = [], engine.backend.reserve
        engine.backend.reserve = lambda *room: asked.append(room[0]) or reserve(*room)
        engine.submit([request_of(1, 1)] * MAX_SEQUENCES + [request_of(tokens, 1)])
        assert asked[0] >= tokens // PAGE_TOKENS


def test_a_preempted_sequence_resumes_where_it_was(open_engine):
    engine = open_engine("dense", scarce=True)
    events, commands = events_of(engine), commands_of(engine)
    older, younger = sequences = engine.submit([request_of(9, 200, 1), request_of(9, 150, 2)])
    engine.run_until(lambda: (younger, "preempted") in events)
    had, times_s = list(younger.tokens), list(younger.times_s)
    assert len(had) > PAGE_TOKENS and not engine.scheduler.pool.held(younger)
    engine.run_until(lambda: younger.has_ended)
    preempted, *refusals, admitted = events[2:]
    assert (preempted, admitted) == ((younger, "preempted"), (younger, "admitted"))
    assert set(refusals) == {(younger, "no_pages")} and older.has_ended
    assert had in [order.tokens for command in commands for order in command.orders]
    assert younger.times_s[: len(times_s)] == times_s
    assert_as_alone(engine, sequences)


def test_a_preempted_request_for_logits_gets_each_row_once(open_engine):
    engine = open_engine("experts", scarce=True)
    events = events_of(engine)
    engine.submit([request_of(9, 70)])
    wanted = Request(request_of(60, 0).prompt, 0, logits=Logits(5, 1, "decode"))
    (younger,) = engine.submit([wanted])
    engine.run_until(lambda: len(younger.logits) == 9)
    with engine.exclusive():
        engine.drain()
        engine.scheduler.residents.preempt_youngest()
    engine.finish([younger])
    assert (younger, "preempted") in events and sum(map(len, younger.logits)) == 55
    assert_as_alone(engine, [younger])


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones(open_engine):
    engine = open_engine("dense", scarce=True)
    short = engine.submit([request_of(2, 9)])
    (long,) = engine.submit([request_of(230, 3)])
    for seed in range(20):
        short += engine.submit([request_of(2, 9, seed)])
        take_step(engine, short)
    assert len(new_tokens(long)) == 3


def test_windowed_layers_give_their_pages_back(open_engine):
    engine, held = open_engine("windowed", longest=2_000), []
    pool, windows = engine.scheduler.pool, engine.backend.lowered.plan.page_windows
    (sequence,) = engine.submit([request_of(1_600, 2 * PAGE_TOKENS)])
    before_each_step(engine, lambda: held.append(pool.held(sequence)))
    engine.finish([sequence])
    every_page = len(sequence.tokens) // PAGE_TOKENS
    assert set(windows) == {9, None}
    assert held[-1] <= sum(2 if window else every_page for window in windows)
    assert pool.size < every_page * len(windows)
    logits, _ = engine.teacher_force(np.array(sequence.tokens), "rows128", len(sequence.tokens) - 2)
    assert (
        sequence.request.sampling.draw(logits[0], len(sequence.tokens) - 1) == sequence.tokens[-1]
    )


def test_a_call_alone_repeats_exactly_whatever_came_before(open_engine):
    engine = open_engine("experts")
    commands, tokens = commands_of(engine), request_of(30, 0).prompt
    requests = [
        request_of(70, 9),
        request_of(5, 40, 1),
        Request(tokens, 0, logits=Logits(3, 4, "rows32")),
    ]

    def call():
        commands.clear()
        *_, last = sequences = run_together(engine, requests)
        steps = [(c.bucket, c.steps, [(o.position, o.rows) for o in c.orders]) for c in commands]
        return steps, [s.tokens for s in sequences], np.concatenate(last.logits).tobytes()

    expected = call()
    (abandoned,) = engine.submit([request_of(3, 200)])
    take_step(engine, [abandoned])
    abandoned.cancel()
    assert engine.scheduler.unfinished and call() == expected


def test_calls_in_turn_need_the_pages_of_one(open_engine):
    engine = open_engine("dense")
    for seed in range(3):
        run_alone(engine, request_of(2 * PAGE_TOKENS, 2, seed))
    assert engine.scheduler.pool.size == 3


@pytest.mark.parametrize("name", ["dense", "windowed"])
def test_a_turn_reuses_all_that_came_before_a_stop_token(open_engine, name):
    """Steps are ordered far beyond it, where a window no longer reaches its page."""
    engine, request = open_engine(name), first_turn(PAGE_TOKENS - 4, 150)
    stop = new_tokens(run_alone(engine, replace(request, new_tokens=3)))[-1]
    # With so many the device does not know of this one, and runs on.
    stops = frozenset({stop, *range(min(stop, 8))})
    (first,) = run_together(engine, [replace(request, stop_tokens=stops)])
    (second,) = run_together(engine, [next_turn(first)])
    assert second.reused_tokens == len(first.tokens) - 1 == PAGE_TOKENS - 2
    assert_as_alone(engine, [second])


def test_cached_pages_go_to_a_request_that_needs_them(open_engine):
    engine = open_engine("dense", scarce=True)
    (first,) = run_together(engine, [first_turn(100, 3)])
    assert len(new_tokens(run_alone(engine, request_of(250, 3)))) == 3
    (second,) = run_together(engine, [next_turn(first)])
    assert second.reused_tokens == 0
    assert_as_alone(engine, [second])


def test_a_turn_that_asks_for_logits_runs_their_rows_again(open_engine):
    engine = open_engine("dense")
    (first,) = run_together(engine, [first_turn(20, 3)])
    wanted = replace(next_turn(first, 0), logits=Logits(6, 16, "rows32"))
    (second,) = run_together(engine, [wanted])
    assert second.reused_tokens == 6
    assert_as_alone(engine, [second])


def test_a_turn_does_not_hold_on_to_those_before_it(open_engine):
    engine = open_engine("dense")
    (turn,) = run_together(engine, [first_turn(3, 2)])
    first = weakref.ref(turn)
    (turn,) = run_together(engine, [next_turn(turn)])
    gc.collect()
    assert turn.reused_tokens and first() is None


def test_turns_of_a_model_that_has_no_cache(last_token_wins):
    with mpkspec.load(last_token_wins, device="cpu") as model:
        (first,) = run_together(model._engine, [first_turn(3, 2)])
        assert_as_alone(model._engine, run_together(model._engine, [next_turn(first)]))
