"""When the engine drafts, and how much. Its costs are those of an H100 and a model of real size."""

from types import SimpleNamespace

import numpy as np
import pytest

from mpkspec.api.drafter import with_draft
from mpkspec.device.numpy.backend import NumpyBackend
from mpkspec.engine.request import Request, Sequence
from mpkspec.engine.speculation import Speculation
from mpkspec.lower.pipeline import lower
from tests.engine.options import Lottery


def speculation_of(spec="qwen3-8b", draft="ngram", device="cuda"):
    lowered = with_draft(lower(spec, {"num_hidden_layers": 8}), draft)
    rates = NumpyBackend.rates if device == "cpu" else (3.1e12, 5.4e14)
    backend = SimpleNamespace(lowered=lowered, device=device, rates=rates, most_round_rows=128)
    return Speculation(backend)


def decoding(tokens=(1, 2, 3) * 4, new_tokens=1000, **more):
    sequence = Sequence(0, Request(np.array(tokens[:-1]), new_tokens, **more))
    sequence.tokens, sequence.planned = list(tokens), len(tokens) - 1
    return sequence


def follow(speculation, sequence, tokens, accepted):
    """Gives the rows of each step, where a round accepts up to so many drafts."""
    steps = []
    while len(sequence.tokens) < tokens:
        steps.append(rows := speculation.rows([sequence]).get(sequence, 1))
        speculation.note_order(sequence, rows, rows > 1)
        sequence.tokens += [3] * min(rows, 1 + accepted)
        sequence.planned = len(sequence.tokens) - 1
        if rows > 1:
            speculation.note_round(sequence, rows - 1, min(rows - 1, accepted))
    return steps


def test_a_sequence_whose_drafts_fail_rests_ever_longer_and_recovers():
    speculation, sequence = speculation_of(), decoding()
    steps = follow(speculation, sequence, 600, accepted=0)
    assert steps[0] > 1 and 0 < sum(rows > 1 for rows in steps[300:]) <= 6
    assert follow(speculation, sequence, 900, accepted=15)[-3:-1] == [16, 16]


def test_fewer_are_drafted_where_fewer_are_accepted():
    assert 1 < follow(speculation_of(), decoding(), 100, accepted=1)[-1] < 10


def test_on_the_cpu_only_long_runs_pay():
    """A step of two rows takes nearly three times as long there as a step of one."""
    speculation = speculation_of("smollm2-135m", device="cpu")
    short, long = (follow(speculation, decoding(), 600, accepted) for accepted in (1, 15))
    assert sum(rows > 1 for rows in short) < 0.05 * len(short) and long[-2] == 16


def test_a_lookup_begins_only_where_the_last_tokens_have_come_before():
    speculation = speculation_of()
    assert not speculation.rows([decoding(range(50))])
    assert speculation.rows([decoding([*range(50), 7, 8, 9])])


def test_a_fuller_step_has_fewer_drafts_and_a_full_one_none():
    speculation = speculation_of()
    rows = [speculation.rows([decoding() for _ in range(count)]) for count in (1, 16, 60, 100)]
    most = [max(own.values(), default=1) for own in rows]
    assert most[0] > most[1] > most[2] > most[3] == 1
    assert all(sum(own.values()) <= 128 for own in rows)


def test_experts_make_rows_dearer():
    dense, sparse = (
        speculation_of(spec).rows([decoding()]) for spec in ("qwen3-8b", "qwen3-30b-a3b")
    )
    assert max(sparse.values()) < max(dense.values())


@pytest.mark.parametrize(("more", "rows"), [({"grammar": Lottery(9)}, 1), ({"new_tokens": 4}, 3)])
def test_none_is_drafted_under_a_grammar_or_past_the_limit(more, rows):
    sequence = decoding(**more)
    assert speculation_of().rows([sequence, decoding()])[sequence] == rows
