"""Recurrent state: its pages, its snapshots, and what happens when a step is cut or abandoned."""

from dataclasses import replace

import numpy as np
import pytest

from mpkspec import InputError
from mpkspec.engine.request import Logits, NanError, Request
from mpkspec.ir.cost import floor_bytes
from mpkspec.lower.pipeline import lower
from tests import reference
from tests.engine.scripts import assert_nothing_leaks, take_step
from tests.engine.test_prefix_cache import last_logits, reused, rows_in, sharing, tokens
from tests.engine.test_scheduling import run_together
from tests.engine.watch import assert_as_alone, commands_of, events_of, request_of


def test_a_one_token_prompt_in_used_pages_starts_clean(open_engine):
    engine, request = open_engine("hybrid"), Request(tokens(1), 0, logits=Logits(0, 1, "decode"))
    (first,) = run_together(engine, [request])
    run_together(engine, [request_of(9, 2)])
    (second,) = run_together(engine, [request])
    assert np.array_equal(first.logits, second.logits)


def test_a_prompt_in_pieces_of_65_2_and_33(open_engine, monkeypatch):
    engine, sizes = open_engine("hybrid"), {0: 65, 65: 2, 67: 33}
    whole, _ = engine.teacher_force(tokens(100), "rows128")
    monkeypatch.setattr(engine.scheduler, "_prompt_rows", lambda own, *_: sizes[own.planned])
    commands = commands_of(engine)
    assert reference.error(engine.teacher_force(tokens(100), "rows128")[0], whole) < 1e-5
    assert [command.orders[0].rows for command in commands] == [65, 2, 33]


def test_a_prompt_that_is_sent_again_whole_or_in_part(open_engine):
    """No token enters the state twice. The half finds no snapshot, and leaves one."""
    engine, prompt = open_engine("hybrid"), tokens(150)
    assert reused(engine, sharing(prompt)) == 0
    commands = commands_of(engine)
    sequences = [run_together(engine, [last_logits(own)])[0] for own in (prompt, prompt[:90])]
    assert [s.reused_tokens for s in sequences] == [128, 0] and rows_in(commands) == 22 + 90
    sequences += run_together(engine, [last_logits(prompt[:90])])
    assert sequences[-1].reused_tokens == 64
    assert_as_alone(engine, sequences)


def test_the_next_turn_goes_on_though_the_end_of_the_prompt_was_rewritten(open_engine):
    engine = open_engine("hybrid")
    reused(engine, sharing(tokens(130)))
    (turn,) = run_together(engine, [last_logits(tokens(125), tokens(9, 1))])
    assert turn.reused_tokens == 64
    assert_as_alone(engine, [turn])


def test_a_common_beginning_is_reused_from_the_third_request_or_at_once_in_company(open_engine):
    engine = open_engine("hybrid")
    in_turn = [sharing(tokens(70), tokens(80, seed), new_tokens=1) for seed in (1, 2, 3)]
    assert [reused(engine, request) for request in in_turn] == [0, 0, 64]
    together = run_together(engine, [last_logits(tokens(66, 4), [n] * 4) for n in range(3)])
    assert [sequence.reused_tokens for sequence in together] == [0, 64, 64]
    assert_nothing_leaks(engine)
    assert_as_alone(engine, together)


def test_a_snapshot_with_no_room_beside_it_is_passed_over(open_engine):
    engine = open_engine("hybrid")
    reused(engine, sharing(tokens(90)))
    assert_nothing_leaks(engine)
    pool = engine.scheduler.pool
    engine.backend.cache_bytes = pool.size * engine.backend.page_bytes
    pool.take(len(pool._free) - 1)
    (sequence,) = run_together(engine, [last_logits(tokens(90))])
    assert sequence.reused_tokens == 0
    assert_as_alone(engine, [sequence])


def test_a_snapshot_that_gave_a_nan_is_not_offered_again(open_engine):
    engine, request = open_engine("hybrid"), sharing(tokens(90))
    reused(engine, request)
    engine.backend.state.pages.data[:] = np.nan
    failed, *later = (run_together(engine, [request])[0] for _ in range(3))
    assert isinstance(failed.error, NanError) and [s.reused_tokens for s in later] == [0, 64]
    assert not any(sequence.error for sequence in later)


def test_state_counts_toward_admission_and_is_computed_again_after_preemption(open_engine):
    engine = open_engine("hybrid")
    pool, events = engine.scheduler.pool, events_of(engine)
    engine.backend.cache_bytes = (2 * pool.most_needed(128) + 1) * engine.backend.page_bytes
    commands = commands_of(engine)
    sequences = run_together(engine, [*(request_of(63, 68, n) for n in (0, 1)), request_of(1, 1)])
    assert max(len(command.orders) for command in commands) == 2
    assert (sequences[1], "preempted") in events
    assert_nothing_leaks(engine)
    assert_as_alone(engine, sequences[1:])


def test_a_cache_that_cannot_hold_the_state_is_refused(open_engine):
    engine = open_engine("hybrid")
    engine.backend.cache_bytes = engine.scheduler.pool.fixed_pages * engine.backend.page_bytes
    with pytest.raises(InputError, match="2 tokens and its recurrent state would take"):
        engine.finish(engine.submit([request_of(1, 1)]))


def test_a_step_whose_result_is_lost_does_not_enter_the_state_twice(open_engine):
    engine = open_engine("hybrid")
    sequences = engine.submit([replace(request_of(5, 12), shares_prefix=True)])
    take_step(engine, sequences)
    with engine.exclusive() as backend:
        engine.scheduler.send_commands()
        backend._make_progress()
        engine.scheduler.start_over()
    engine.finish(sequences)
    assert_nothing_leaks(engine)
    assert_as_alone(engine, sequences)


def test_the_floor_has_each_sequence_s_state_read_and_written():
    graph = lower("qwen3.5-9b", {"num_hidden_layers": 3}).used
    layer_bytes = 2 * 32 * 128 * 128 * 4 + 8192 * 4 * 4
    assert floor_bytes(graph, 100, rows=5) - floor_bytes(graph, 100) == 4 * 3 * layer_bytes
