"""One sequence: its tokens follow its logits, and it stops, resumes and keeps its cache."""

from dataclasses import replace

import numpy as np
import pytest

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.weights import Weights
from mpkspec.engine.request import Request, Turns
from tests.engine.scripts import new_tokens
from tests.gpu import gate
from tests.gpu.loaded import forget_prefixes, idle, read_cursors, short_launches
from tests.gpu.models import on
from tests.gpu.workloads import together


@pytest.mark.parametrize("length", [1, 2, 17, 32, 33, 65, 129])
@on("dense")
def test_generation_follows_the_logits(loaded, length):
    prompt = loaded.tokens(130)[:length]
    new = loaded.model.generate(prompt, 80).token_ids
    assert gate.shortfall(loaded.model, prompt, new) <= (gate.NEAR_TIE if length > 1 else 0)


@on("two-ranks", "two-cards", "rtx3090", "rtx5090")
def test_a_launch_of_many_steps_reads_the_cache_that_it_wrote(loaded):
    """After a prompt of one token, one kernel gives both the tokens and the logits."""
    new = loaded.model.generate([5], 150).token_ids
    assert gate.shortfall(loaded.model, [5], new) == 0


@on("dense")
def test_generation_changes_kernel_as_the_context_grows(loaded):
    switch = loaded.backend.long_from
    request = Request(np.array(loaded.tokens(switch - 10)), 31)
    run = gate.run_twice(loaded.engine, together([request]))
    assert [step.bucket for step in run.steps][-30:] == ["decode"] * 10 + ["long"] * 20
    gate.Comparison(run, loaded.reference)


@on("dense", "gpt_oss", "two-ranks", "two-cards")
def test_short_launches_resume(loaded):
    def tokens():
        prompts = [loaded.tokens(70)[:length] for length in (3, 70, 20)]
        batch = loaded.model.generate(prompts, 30, temperature=1, seed=5)
        return [own.token_ids for own in (loaded.model.generate(prompts[1], 40), *batch)]

    expected = tokens()
    with short_launches(loaded.backend, 3):
        assert tokens() == expected


@on("dense")
def test_a_kept_cache_survives_growth_and_a_cancel(loaded):
    prompt, found = np.array(loaded.tokens(150)), []

    def begin(request, tokens):
        (sequence,) = engine.submit([request])
        engine.run_until(lambda: len(sequence.times_s) >= tokens or sequence.has_ended)
        sequence.cancel()
        engine.run_until(lambda: sequence.has_ended)
        return sequence

    with loaded.load_afresh(max_context=100_000) as model:
        engine, pages = model._engine, model._engine.backend.pages
        for grows in (True, False):
            forget_prefixes(engine)
            turn = {"shares_prefix": True, "conversation": Turns()}
            begin(Request(prompt[:104], 500, **turn), 1)
            sizes = len(pages), pages.table_pages
            later = begin(Request(prompt, 90_000, **turn), 20)
            assert later.reused_tokens == 104
            assert (len(pages) > sizes[0], pages.table_pages > sizes[1]) == (grows, grows)
            found.append(new_tokens(later)[:20])
        assert found[0] == found[1]
        assert gate.shortfall(model, prompt.tolist(), found[0]) <= gate.NEAR_TIE


@on("dense")
def test_a_stop_token_ends_the_sequence_on_the_device(loaded):
    """It may take one more step, which was planned before the token was chosen."""
    request = Request(np.array(loaded.tokens(59)), 200)
    free = new_tokens(together([request])(loaded.engine)[0])
    for stop in (free[0], free[7]):
        stopping = replace(request, stop_tokens=frozenset({2050, stop}))

        def workload(engine, stopping=stopping):
            sequences = together([stopping])(engine)
            with idle(engine):
                return sequences

        run = gate.run_once(loaded.engine, workload)
        assert new_tokens(run.sequences[0]) == free[: free.index(stop) + 1]
        assert len(run.steps) <= free.index(stop) + 2


@on("dense", "rtx3090", "two-ranks", "two-cards")
def test_an_interrupt_stops_every_rank_soon(loaded):
    model, pieces = loaded.model, []

    def interrupt(piece):
        pieces.append(piece)
        if len(pieces) == 3:
            raise KeyboardInterrupt

    expected = model.generate([*range(20)], 9).token_ids
    for prompts in ([*range(20)], [[1, 2], [3]]) * 5:
        pieces.clear()
        before = read_cursors(loaded.engine)[0]
        with pytest.raises(KeyboardInterrupt):
            model.generate(prompts, 4000, on_text=interrupt)
        cursors = read_cursors(loaded.engine)
        assert len(set(cursors.tolist())) == 1 and cursors["serial"][0] - before["serial"] < 1000
    assert model.generate([*range(20)], 9).token_ids == expected


@on("dense", "four-ranks", "four-cards")
def test_the_device_makes_the_same_random_weights_as_the_host(loaded):
    class FromTheHost(Weights):
        rows = staticmethod(RandomWeights(0).rows)

    with loaded.load_afresh() as model:
        expected = model.logits(loaded.tokens(59))
        with idle(model._engine) as backend:
            backend.load(FromTheHost())
        assert np.array_equal(model.logits(loaded.tokens(59)), expected)
