"""Any valid spec runs: the task graph against a plain evaluation. tests/gpu has the GPU's half."""

import numpy as np
import pytest

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.device.numpy.backend import CpuExecutor
from mpkspec.ir import expr
from mpkspec.ir.ops import OPS
from mpkspec.lower.pipeline import lower
from tests import plain, reference
from tests.random_specs import SEEDS, VOCABULARY, write_random_spec
from tests.shapes import some_tokens


@pytest.mark.parametrize("seed", SEEDS)
def test_the_task_graph_agrees_with_a_plain_evaluation(tmp_path, seed):
    lowered, weights = lower(write_random_spec(tmp_path, seed)), RandomWeights(seed)
    tokens = np.array(some_tokens(75, VOCABULARY))
    expected = plain.Evaluation(lowered.used, weights, tokens)
    executor = CpuExecutor(lowered, (1, 3, 13)[seed % 3])
    executor.load(weights)
    for step, kind in executor.kinds.items():
        if step == "wide":
            logits, _ = executor.teacher_force(tokens, "prefill", after=70)
            assert reference.error(logits, expected.logits[70:]) < 1e-4
        elif step != "batch32":
            count = 75 if kind.rows > 8 else 20
            logits = executor.logits(tokens[:count], step)
            assert reference.error(logits, expected.logits[:count]) < 1e-4

    unfused = CpuExecutor(lowered.unfused(), 1)
    unfused.load(weights)
    values = unfused.values(tokens)
    assert values.keys() == lowered.used.definitions.keys()
    for value, data in values.items():
        np.testing.assert_allclose(data, expected[value], rtol=1e-3, atol=1e-3)


def test_the_seeds_reach_every_op(tmp_path):
    graphs = [lower(write_random_spec(tmp_path, seed)).plan.graph.source for seed in SEEDS]
    ops = {value.op for graph in graphs for value in graph.definitions}
    assert ops == {*OPS, "experts", "expression"}
    splits = [r for g in graphs for v, r in g.definitions.items() if v.op == "split"]
    assert {type(root) for root in splits} == {expr.Read, expr.Pick}  # folded, and not
