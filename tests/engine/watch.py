"""Sees what an engine on the NumPy backend does, and makes requests for it."""

import numpy as np

from mpkspec.engine.request import Request
from mpkspec.ir.sampling import Sampling
from tests.engine.scripts import run_alone

VOCABULARY = 331


def request_of(prompt_tokens, new_tokens, seed=0, **more):
    prompt = np.random.default_rng(seed).integers(VOCABULARY, size=prompt_tokens)
    return Request(prompt, new_tokens, sampling=Sampling(1.0, seed=seed), **more)


def commands_of(engine):
    """Grows by each command that is sent."""
    commands, submit = [], engine.backend.submit
    engine.backend.submit = lambda command: (commands.append(command), submit(command))
    return commands


def events_of(engine):
    """Grows by a Sequence and `admitted` or `preempted`, as each happens."""
    events = []
    engine.scheduler.residents._note = lambda *event: events.append(event)
    return events


def before_each_step(engine, call):
    engine.backend.order = lambda program: (call(), range(len(program.tasks)))[1]


def assert_as_alone(engine, sequences):
    """One that was cancelled has the beginning of what it gets alone."""
    for sequence in sequences:
        alone = run_alone(engine, sequence.request)
        assert sequence.has_ended and not sequence.error and not alone.error
        assert sequence.tokens == alone.tokens[: len(sequence.tokens)]
        assert len(sequence.times_s) == len(sequence.tokens) - len(sequence.request.prompt)
        ours, theirs = ([row for step in s.logits for row in step] for s in (sequence, alone))
        np.testing.assert_allclose(ours, theirs[: len(ours)], rtol=1e-3, atol=1e-4)
        ours, theirs = ([r.tolist() for step in s.experts for r in step] for s in (sequence, alone))
        assert ours == theirs[: len(ours)]
        if not sequence.is_cancelled:
            assert (len(sequence.tokens), len(ours)) == (len(alone.tokens), len(theirs))
