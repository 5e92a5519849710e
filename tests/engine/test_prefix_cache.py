"""The prefix cache, in cases made by hand."""

from dataclasses import replace

import numpy as np
import pytest

from mpkspec.engine import admission
from mpkspec.engine.request import Logits, NanError, Request
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.sampling import Sampling
from tests.engine.scripts import assert_nothing_leaks, new_tokens, run_alone, take_step
from tests.engine.test_scheduling import first_turn, next_turn, run_together
from tests.engine.watch import assert_as_alone, commands_of, events_of, request_of


def tokens(count, seed=0):
    return request_of(count, 0, seed).prompt


def sharing(*parts, new_tokens=2):
    return Request(np.concatenate(parts), new_tokens, shares_prefix=True)


def last_logits(*parts):
    request = sharing(*parts, new_tokens=0)
    return replace(request, logits=Logits(len(request.prompt) - 3, 3, "rows32"))


def reused(engine, request):
    (sequence,) = run_together(engine, [request])
    return sequence.reused_tokens


def rows_in(commands):
    return sum(order.rows * command.steps for command in commands for order in command.orders)


@pytest.mark.parametrize(("common", "expected"), [(63, 0), (64, 64), (127, 64), (150, 128)])
def test_whole_pages_are_reused_and_take_no_step(open_engine, common, expected):
    engine = open_engine("dense")
    assert reused(engine, sharing(tokens(150))) == 0
    commands = commands_of(engine)
    (second,) = run_together(engine, [last_logits(tokens(common), tokens(9, 1))])
    assert (second.reused_tokens, rows_in(commands)) == (expected, common + 9 - expected)
    assert_as_alone(engine, [second])


def test_the_last_token_always_takes_a_step_and_new_tokens_are_cached_too(open_engine):
    engine = open_engine("dense")
    (first,) = run_together(engine, [sharing(tokens(120), new_tokens=12)])
    assert reused(engine, sharing(first.tokens[:128])) == 64
    assert reused(engine, sharing(first.tokens[:129])) == 128


def test_prompts_that_differ_in_their_first_page_share_no_later_one(open_engine):
    engine, other = open_engine("dense"), tokens(200)
    other[5] += 1
    reused(engine, sharing(tokens(200)))
    reused(engine, sharing(other[:70]))
    (second,) = run_together(engine, [last_logits(other)])
    assert second.reused_tokens == PAGE_TOKENS  # its own first page, and not the other's second
    assert_as_alone(engine, [second])


def test_a_request_that_does_not_ask_neither_takes_nor_gives(open_engine):
    engine, request = open_engine("dense"), sharing(tokens(200))
    assert not run_alone(engine, request).page_keys and reused(engine, request) == 0
    assert run_alone(engine, request).reused_tokens == 0 and reused(engine, request) == 192


def test_a_window_finds_pages_that_it_had_slid_past(open_engine):
    engine = open_engine("windowed", longest=512, overrides={"sliding_window": 128})
    pool = engine.scheduler.pool
    (first,) = run_together(engine, [sharing(tokens(400))])
    request = last_logits(tokens(200), tokens(20, 1))
    (second,) = run_together(engine, [request])
    assert second.reused_tokens == 192
    assert_as_alone(engine, [second])
    # Without its third page, the window can resume only before that or well after it.
    windowed = engine.backend.lowered.plan.page_windows.index(128)
    pool._free += pool.cache.forget((windowed, first.page_keys[2]))
    later = run_together(engine, [last_logits(tokens(330)), last_logits(tokens(270))])
    assert [sequence.reused_tokens for sequence in later] == [320, 128]
    assert_as_alone(engine, later)


def test_prompts_that_arrive_together_compute_and_hold_their_beginning_once(open_engine):
    engine = open_engine("dense")
    requests = [sharing(tokens(128), tokens(5, seed), new_tokens=40) for seed in range(1, 5)]
    commands, sequences = commands_of(engine), engine.submit([*requests, request_of(7, 1)])
    engine.run_until(lambda: all(map(new_tokens, sequences)))
    assert [order.rows for order in commands[0].orders] == [133, 7]  # the last has not waited
    assert [sequence.reused_tokens for sequence in sequences] == [0, 128, 128, 128, 0]
    assert list(engine.scheduler.pool.cache.users.values()) == [4, 4]
    engine.finish(sequences)
    assert_as_alone(engine, sequences)


def test_shared_pages_let_more_run_together(open_engine):
    engine = open_engine("dense", scarce=True, longest=6 * PAGE_TOKENS)
    reused(engine, sharing(tokens(193)))
    commands = commands_of(engine)
    sequences = run_together(engine, [sharing(tokens(192), [n], new_tokens=9) for n in range(3)])
    assert len(commands[0].orders) == 3
    assert_as_alone(engine, sequences)


def test_one_that_waits_for_a_cancelled_prompt_goes_on_alone(open_engine):
    engine = open_engine("dense", longest=2000)
    first, second = sequences = engine.submit([sharing(tokens(1700))] * 2)
    take_step(engine, sequences)
    first.cancel()
    engine.finish([second])
    assert 0 < second.reused_tokens < 1600
    assert_nothing_leaks(engine)
    assert_as_alone(engine, [second])


def test_the_least_recently_used_goes_first_and_from_its_end(open_engine):
    engine = open_engine("dense", scarce=True, longest=6 * PAGE_TOKENS)
    engine.scheduler.pool.grow_to(engine.backend.reserve(6, 0))
    one, other, third = (sharing(tokens(130, seed)) for seed in range(3))
    assert [reused(engine, request) for request in (one, other, one, third)] == [0, 0, 128, 0]
    assert [reused(engine, request) for request in (one, other)] == [128, 64]


def test_the_pool_grows_only_so_far_for_idle_pages(open_engine):
    engine = open_engine("dense")
    for seed in range(25):
        reused(engine, sharing(tokens(70, seed)))
    assert engine.scheduler.pool.size == 2 + 8 * 2
    assert reused(engine, sharing(tokens(70, 15))) == 64


def test_page_tables_that_do_not_fit_one_command_go_in_the_next(open_engine, monkeypatch):
    monkeypatch.setattr(admission, "ADMITTED_PAGES", 5)
    engine = open_engine("dense")
    reused(engine, sharing(tokens(130)))
    commands = commands_of(engine)
    sequences = run_together(engine, [sharing(tokens(130), [n]) for n in range(5)])
    assert [len(command.admissions) for command in commands[:3]] == [2, 2, 1]
    assert_as_alone(engine, sequences)


def test_a_partial_page_is_for_its_own_conversation_alone(open_engine):
    engine = open_engine("dense")
    one, other = (run_together(engine, [first_turn(100, 3)])[0] for _ in range(2))
    assert reused(engine, sharing(one.tokens, [7])) == other.reused_tokens == 64
    rewritten = replace(next_turn(other), prompt=np.array([*other.tokens[:90], 7, 8]))
    turns = run_together(engine, [next_turn(one), rewritten])
    assert [turn.reused_tokens for turn in turns] == [102, 90]
    assert_as_alone(engine, turns)


def test_a_partial_page_is_of_no_use_after_another_beginning(open_engine):
    engine = open_engine("dense")
    (first,) = run_together(engine, [first_turn(100, 3)])
    reused(engine, sharing(tokens(70, 1)))
    request = last_logits(tokens(64, 1), first.tokens[64:], [7, 8, 9])
    (second,) = run_together(engine, [replace(request, conversation=first.request.conversation)])
    assert second.reused_tokens == 64
    assert_as_alone(engine, [second])


def test_a_preempted_request_with_penalties_has_the_same_tokens_and_usage(open_engine):
    engine = open_engine("dense", scarce=True, longest=5 * PAGE_TOKENS)
    how = Sampling(1.0, seed=3, presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.3)
    request = replace(sharing(tokens(64), tokens(9, 1), new_tokens=150), sampling=how)
    reused(engine, sharing(tokens(65)))
    events = events_of(engine)
    _, younger = run_together(engine, [request_of(9, 200, 2), request])
    assert (younger, "preempted") in events and younger.reused_tokens == 64
    assert_as_alone(engine, [younger])


def test_free_pages_full_of_nan_change_no_logit(open_engine):
    engine, request = open_engine("windowed"), last_logits(tokens(3))
    (clean,) = run_together(engine, [request])
    assert_nothing_leaks(engine)
    engine.backend.state.pages.data[:] = np.nan
    (later,) = run_together(engine, [request])
    assert np.array_equal(later.logits, clean.logits)


def test_pages_that_gave_a_nan_are_not_offered_again(open_engine):
    engine, request = open_engine("dense"), sharing(tokens(130))
    reused(engine, request)
    engine.backend.state.pages.data[:] = np.nan
    failed, second = (run_together(engine, [request])[0] for _ in range(2))
    assert isinstance(failed.error, NanError) and second.reused_tokens == 0
    assert_as_alone(engine, [second])
