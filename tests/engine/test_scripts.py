"""What holds for any script of requests."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from mpkspec.ir.layout import PAGE_TOKENS
from tests.engine.scripts import (
    MODELS,
    assert_nothing_leaks,
    make_script,
    make_sharing_script,
    new_tokens,
    run_script,
    take_step,
)
from tests.engine.watch import VOCABULARY, assert_as_alone, commands_of, events_of


def script_for(engine, seed, **options):
    return make_script(seed, VOCABULARY, engine.backend.buckets.values(), **options)


def checked_step(engine, sequences):
    take_step(engine, sequences)
    pool, residents = engine.scheduler.pool, engine.scheduler.residents
    tables, cache = [table for own in pool._tables.values() for table in own], pool.cache
    private = [page for t in tables for page in t.pages[max(t.first, t.shared) :]]
    private += [page for own in pool.fixed.values() for page in own]
    shared = [page for t in tables for page in t.pages[t.first : t.shared]]
    shared += [page for own in residents.prefixes.snapshots._restoring.values() for page in own]
    assert Counter(shared) == cache.users
    assert sorted([*private, *cache.users, *cache.idle, *pool._free]) == list(range(pool.size))
    assert set(cache.idle) == set(cache.pages.values()) - set(cache.users)
    for sequence in residents.running:  # none writes to a page that another may read
        assert all(
            t.shared * PAGE_TOKENS <= sequence.cached for t in pool._tables.get(sequence, ())
        )
    slots = [sequence.slot for sequence in residents.running]
    assert len({*slots, *residents._free_slots}) == len(slots) + len(residents._free_slots) == 256
    unended = [s.number for s in (*residents.running, *residents.waiting) if not s.has_ended]
    assert unended == sorted(unended)  # none has passed an older one, so none can starve


_WITHOUT_STATE = [name for name in MODELS if name != "hybrid"]  # which takes far longer
_POOLS = [(False, 1), (True, 1), (True, 2)]


@pytest.mark.parametrize(
    ("name", "scarce", "ranks"),
    [*((name, *pool) for name in _WITHOUT_STATE for pool in _POOLS), ("hybrid", True, 2)],
)
def test_every_request_gets_what_it_gets_alone_and_nothing_leaks(open_engine, name, scarce, ranks):
    engine = open_engine(name, scarce, tensor_parallel=ranks)
    commands, events = commands_of(engine), events_of(engine)
    first_seed = 100 * list(MODELS).index(name) + 10 * scarce + ranks
    for seed in range(first_seed, first_seed + 2 // ranks):
        sequences = run_script(engine, script_for(engine, seed), step=checked_step)
        assert_nothing_leaks(engine)
        assert_as_alone(engine, sequences)
    assert any(len(command.orders) > 1 for command in commands)
    # The model with experts has a window in every layer, and so never needs many pages.
    if name != "hybrid":  # see test_state.py
        assert any(event == "preempted" for _, event in events) == (scarce and name != "experts")


@pytest.mark.parametrize(("name", "scarce"), [*product(MODELS, [True]), ("windowed", False)])
def test_so_it_is_when_most_prompts_begin_alike(open_engine, name, scarce):
    engine = open_engine(name, scarce)
    script = make_sharing_script(list(MODELS).index(name), VOCABULARY, "rows32")
    sequences = run_script(engine, script, step=checked_step)
    assert_nothing_leaks(engine)
    assert sum(sequence.reused_tokens >= PAGE_TOKENS for sequence in sequences) > 2
    assert_as_alone(engine, sequences)


def test_tokens_follow_the_logits_of_a_single_step(open_engine):
    """A request alone shares its machinery with the others, so this has a witness that does not."""
    engine = open_engine("windowed", scarce=True)
    for sequence in run_script(engine, make_script(7, VOCABULARY)):
        request, new = sequence.request, new_tokens(sequence)
        logits, _ = engine.teacher_force(np.array(sequence.tokens), "rows2048")
        positions = range(len(request.prompt), len(sequence.tokens))
        assert new == [request.sampling.draw(logits[at - 1], at) for at in positions]
        assert not request.stop_tokens & set(new[:-1])
        is_whole = len(new) == request.new_tokens or set(new[-1:]) & request.stop_tokens
        assert is_whole or sequence.is_cancelled


def test_the_scripts_reach_what_they_are_for(open_engine):
    engine = open_engine("dense")
    commands = commands_of(engine)
    sequences = run_script(engine, script_for(engine, 0, count=40))
    assert any(s.reused_tokens for s in sequences) and any(s.logits for s in sequences)
    assert any(s.reused_tokens % PAGE_TOKENS for s in sequences)
    assert any(s.is_cancelled and not s.is_complete for s in sequences)
    assert any(s.is_complete and len(s.tokens) < s.request.max_length for s in sequences)
    rows = [[order.rows for order in command.orders] for command in commands]
    assert any(1 in own and sum(count > 1 for count in own) > 1 for own in rows)
    assert {"rows32", "rows128", "rows2048"} <= {command.bucket for command in commands}
    assert any(command.steps > 1 for command in commands)
