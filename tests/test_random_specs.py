"""Any valid spec runs: the task graph against a plain evaluation. tests/gpu has the GPU's half."""

import numpy as np
import pytest

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.ir import expr
from mpkspec.ir.ops import OPS
from mpkspec.lower.pipeline import lower
from tests import plain, reference
from tests.buckets import engine_of, in_every_bucket
from tests.random_specs import SEEDS, VOCABULARY, write_random_spec
from tests.shapes import some_tokens


@pytest.mark.parametrize("seed", SEEDS)
def test_every_bucket_agrees_with_a_plain_evaluation(tmp_path, seed):
    lowered, weights = lower(write_random_spec(tmp_path, seed)), RandomWeights(seed)
    tokens = np.array(some_tokens(75, VOCABULARY))
    expected = plain.Evaluation(lowered.used, weights, tokens)
    for name, logits in in_every_bucket(
        engine_of(lowered, (1, 3, 13)[seed % 3], seed), tokens
    ).items():
        assert reference.error(logits, expected.logits[-len(logits) :]) < 1e-4, name

    unfused = engine_of(lowered.unfused(), 1, seed)
    values = unfused.backend.state.kept
    values |= {
        value: np.full((len(tokens), value.size), np.nan) for value in lowered.used.definitions
    }
    unfused.teacher_force(tokens, "rows128")
    for value, data in values.items():
        np.testing.assert_allclose(data, expected[value], rtol=1e-3, atol=1e-3)


def test_the_seeds_reach_every_op(tmp_path):
    graphs = [lower(write_random_spec(tmp_path, seed)).plan.graph.source for seed in SEEDS]
    ops = {value.op for graph in graphs for value in graph.definitions}
    assert ops == {*OPS, "experts", "share", "expression"}
    splits = [r for g in graphs for v, r in g.definitions.items() if v.op == "split"]
    assert {type(root) for root in splits} == {expr.Read, expr.Pick}  # folded, and not
