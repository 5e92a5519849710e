"""Penalties, min-p, log-probabilities and grammars, on the NumPy backend."""

from dataclasses import replace

import numpy as np
import pytest

from mpkspec.engine.request import Request, Turns
from mpkspec.errors import InputError, RunError
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.penalties import penalised, penalties_table
from mpkspec.ir.sampling import MOST_BIASES, Sampling
from tests.engine.options import Lottery, assert_follows, requests_with_options
from tests.engine.scripts import LONGEST, assert_nothing_leaks, new_tokens, run_alone, take_step
from tests.engine.watch import VOCABULARY, before_each_step, commands_of, events_of, request_of

LOGITS = np.random.default_rng(0).normal(0, 2, VOCABULARY).astype(np.float32)


def check(engine, sequences):
    for sequence in sequences:
        logits, _ = engine.teacher_force(np.array(sequence.tokens), "rows2048")
        assert_follows(sequence, logits.__getitem__, error=1e-4)


def test_the_bias_repetition_and_min_p_are_those_of_transformers():
    import torch
    from transformers.generation import logits_process as theirs

    how = Sampling(0.7, min_p=0.02, repetition_penalty=1.4, logit_bias=((5, 3.0), (7, -9.0)))
    ids, scores = torch.arange(0, 200, 5)[None], torch.tensor(LOGITS[None])
    scores = theirs.SequenceBiasLogitsProcessor([[[5], 3.0], [[7], -9.0]])(ids, scores)
    scores = theirs.RepetitionPenaltyLogitsProcessor(1.4)(ids, scores)
    table = penalties_table(how, ids[0, :25].tolist(), ids[0, 25:].tolist(), VOCABULARY)
    np.testing.assert_allclose(ours := penalised(LOGITS, table), scores[0], rtol=1e-6)
    kept = theirs.MinPLogitsWarper(0.02)(ids, scores / 0.7)[0].isfinite()
    assert how.kept(ours).tolist() == np.flatnonzero(kept).tolist() and 1 < kept.sum() < 100


def test_top_p_is_of_what_min_p_leaves():
    logits = np.log(np.array([0.4, 0.2, 0.15, *[0.05] * 5], np.float32))
    assert Sampling(1, top_p=0.7).kept(logits).tolist() == [0, 1, 2]
    assert Sampling(1, top_p=0.7, min_p=0.3).kept(logits).tolist() == [0, 1]


@pytest.mark.parametrize(("name", "ranks"), [("dense", 1), ("windowed", 2)])
def test_each_sequence_keeps_its_own_options_as_others_come_and_go(open_engine, name, ranks):
    engine, sequences = open_engine(name, tensor_parallel=ranks), []
    for request in requests_with_options(VOCABULARY, 22, prompt_tokens=30):
        sequences += engine.submit([request])
        take_step(engine, sequences)
    engine.finish(sequences)
    assert_nothing_leaks(engine)
    check(engine, sequences)


def test_a_preempted_request_gets_the_same(open_engine):
    engine = open_engine("dense", scarce=True)
    events, how = events_of(engine), Sampling(1.0, presence_penalty=1, frequency_penalty=0.5)

    def request(seed):
        plain = request_of(LONGEST // 2 - PAGE_TOKENS, PAGE_TOKENS + 6, seed, logprobs=1)
        sampling = replace(how, seed=seed, repetition_penalty=1.2)
        return replace(plain, sampling=sampling, grammar=Lottery(VOCABULARY, seed), scores_from=9)

    engine.finish(sequences := engine.submit([request(0), request(1)]))
    assert (sequences[1], "preempted") in events
    assert sequences[1].tokens == run_alone(engine, request(1)).tokens
    check(engine, sequences)


def test_prompts_are_scored_together_and_return_no_logits(open_engine):
    engine = open_engine("dense")
    commands = commands_of(engine)
    requests = [request_of(n, 0, n, scores_from=1) for n in (1, 2, 200, 100, 30)]
    engine.finish(sequences := engine.submit(requests))
    assert [sum(order.outputs for order in own.orders) for own in commands] == [256, 72]
    assert not engine.backend.state.logits and not any(own.logits for own in sequences)
    check(engine, sequences)


def test_a_next_turn_scores_and_penalises_what_it_could_have_reused(open_engine):
    engine, sharing = open_engine("dense"), {"shares_prefix": True, "conversation": Turns()}
    engine.finish(turns := engine.submit([request_of(30, 5, **sharing)]))
    how = Sampling(repetition_penalty=5)
    request = Request(np.array(turns[0].tokens), 9, sampling=how, scores_from=20)
    engine.finish(sequences := engine.submit([replace(request, **sharing)]))
    assert sequences[0].reused_tokens == 19
    check(engine, sequences)


def test_interruptions_lose_nothing(open_engine):
    engine, steps = open_engine("dense"), iter(range(1000))

    def interrupt_every_third():
        if next(steps) % 3 == 2:
            raise KeyboardInterrupt

    before_each_step(engine, interrupt_every_third)
    sequences, interruptions = engine.submit(requests_with_options(VOCABULARY, 8)), 0
    while not all(sequence.has_ended for sequence in sequences):
        try:
            take_step(engine, sequences)
        except KeyboardInterrupt:
            interruptions += 1
    before_each_step(engine, lambda: None)
    assert interruptions > 1
    check(engine, sequences)


class Failing(Lottery):
    def __init__(self, after, fail):
        super().__init__(VOCABULARY)
        self.after, self.fail = after, fail

    def allowed(self):
        return self.fail() if len(self.accepted) == self.after else super().allowed()


FAILURES = {
    "the grammar failed: division by zero": lambda: 1 / 0,
    "allows none of the model's tokens": lambda: np.array([0] * 10 + [1 << 11, -1], np.int32),
}


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize("message", FAILURES)
def test_a_grammar_that_fails_ends_only_its_request(open_engine, message, after):
    engine, grammars = open_engine("dense"), (Failing(after, FAILURES[message]), Lottery(300), None)
    failing, *others = engine.submit([request_of(4, 8, grammar=own) for own in grammars])
    engine.finish(others)
    assert isinstance(failing.error, RunError) and message in str(failing.error)
    assert len(new_tokens(failing)) == after and not others[0].error
    assert_nothing_leaks(engine)
    check(engine, others[1:])


def test_a_grammar_that_was_interrupted_gets_no_token_twice(open_engine):
    engine, grammar = open_engine("dense"), Lottery(VOCABULARY)

    def accept(token):
        grammar.accepted.append(token)
        raise KeyboardInterrupt

    grammar.accept = accept
    own, other = engine.submit([request_of(4, 8, grammar=grammar), request_of(4, 8)])
    with pytest.raises(KeyboardInterrupt):
        engine.run_until(lambda: other.has_ended)
    engine.finish([other])
    assert "interrupted" in str(own.error) and len(grammar.accepted) == 1
    check(engine, [other])


BAD = {
    "names token 331": {"sampling": Sampling(logit_bias=((VOCABULARY, 1),))},
    "names token -1": {"sampling": Sampling(logit_bias=((-1, 1),))},
    "at most 1,024": {"sampling": Sampling(logit_bias=((0, 1),) * (MOST_BIASES + 1))},
    "from 0 to 20": {"logprobs": 21},
    "not -1": {"logprobs": -1},
    "first token": {"scores_from": 0},
}


def test_a_request_that_a_device_could_not_run_fails_alone(open_engine):
    engine = open_engine("dense")
    requests = [replace(request_of(4, 2), **fields) for fields in BAD.values()]
    *bad, good = engine.submit([*requests, request_of(4, 2)])
    engine.finish([good])
    for message, sequence in zip(BAD, bad, strict=True):
        assert isinstance(sequence.error, InputError) and message in str(sequence.error)
