"""The convolution and the recurrence, apart from any family."""

import numpy as np
import pytest

from mpkspec import InputError
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.lower.pipeline import lower
from tests import plain, reference
from tests.buckets import engine_of, in_every_bucket
from tests.engine.test_prefix_cache import last_logits
from tests.engine.test_scheduling import run_together
from tests.shapes import RECURRENT, some_tokens

START = "model:\n  - x: {op: embed, in: tokens, weight: table, rows: 12, size: 12}\n"
START += "".join(f"  - x{n}: {{op: linear, in: x, weight: w{n}, size: {n}}}\n" for n in (3, 8))
RECURRENCE = {"q": "x", "k": "x", "v": "x", "key_dim": 4, "value_dim": 4}
RECURRENCE |= {"op": "recurrence", "decay": "x3", "write": "x3"}
CONVOLUTION = {"op": "convolution", "in": "x", "weight": "taps", "width": 4}


def test_unusual_steps_match_a_plain_evaluation():
    lowered, tokens = lower(RECURRENT), some_tokens(40, 211)
    expected = plain.Evaluation(lowered.used, RandomWeights(0), tokens).logits
    for name, logits in in_every_bucket(engine_of(lowered, 7), tokens, 9).items():
        assert reference.error(logits, expected[-len(logits) :]) < 1e-4, name


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (RECURRENCE | {"q": "x8"}, "`q` has 8 columns, but `k` has 12"),
        (RECURRENCE | {"q": "x8", "k": "x8"}, "3 heads cannot share 2 keys"),
        (RECURRENCE | {"decay": "x8"}, "`decay` has 8 columns, but there are 3 heads"),
        (RECURRENCE | {"erase": "x"}, "`erase` has 12 columns, but there are 3 heads"),
        (RECURRENCE | {"value_dim": 5}, "do not split into runs of 5"),
        (CONVOLUTION | {"width": 9}, "8"),
        (CONVOLUTION | {"in": ["x", 3]}, "expected a value"),
        (CONVOLUTION | {"in": ["x", "x3"]}, "there are 1 names here, but the step computes 2"),
        ({"op": "weight", "name": "w", "size": 5000, "repeat": 5000}, "at most 16,777,216"),
        ("x * len(3)", "`len` needs a list or text"),
    ],
)
def test_a_mistake_is_named(spec_file, step, message):
    with pytest.raises(InputError, match=message):
        lower(spec_file(f"{START}  - logits: {step}\n"))


def test_ranks_that_cannot_share_the_keys_are_refused():
    with pytest.raises(InputError, match="2 ranks cannot share the 1 key head of a recurrence"):
        lower("mamba2", {"n_groups": 1, "num_hidden_layers": 1}, ranks=2)


def test_a_model_without_attention_goes_on_from_a_snapshot():
    sizes = {"vocab_size": 99, "hidden_size": 8, "num_hidden_layers": 1, "num_heads": 8}
    engine = engine_of(lower("mamba2", sizes | {"head_dim": 2, "state_size": 4}), 1)
    cold, warm = (run_together(engine, [last_logits(some_tokens(90, 99))])[0] for _ in range(2))
    assert (cold.reused_tokens, warm.reused_tokens) == (0, 64)
    assert np.array_equal(cold.logits, warm.logits)
