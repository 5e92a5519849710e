"""With few rows, a norm runs inside the ops on either side of it."""

import numpy as np
import pytest

import mpkspec
from mpkspec.ir import expr
from mpkspec.ir.cores.rowwise import Rowwise
from mpkspec.lower.pipeline import lower
from tests.buckets import program_of
from tests.families import FAMILIES
from tests.shapes import some_tokens, write_spec


def norm_ops(spec, bucket, layer=1):
    """Those of a layer that take a mean over the whole of their output."""
    plan = program_of(lower(spec, {"num_hidden_layers": 3}), bucket, 132).plan
    ops = [op for op in plan.ops if isinstance(op.core, Rowwise) and op.main.origin.layer == layer]
    means = ((op, n) for op in ops for n in expr.walk(op.core.root) if isinstance(n, expr.Mean))
    return list(dict.fromkeys(op for op, mean in means if mean.group == op.core.output.size)), plan


@pytest.mark.parametrize(
    ("spec", "bucket", "count"),
    [
        ("qwen3-0.6b", "rows32", 0),
        ("qwen3-0.6b", "rows128", 0),
        ("qwen3-0.6b", "rows2048", 2),
        ("gpt2", "rows32", 2),  # a LayerNorm takes its mean away before the matmul
    ],
)
def test_which_norms_are_ops(spec, bucket, count):
    assert len(norm_ops(spec, bucket)[0]) == count


def test_a_norm_that_the_experts_read_runs_beside_the_router():
    (norm,), plan = norm_ops("qwen3-30b-a3b", "rows32")
    assert [op.name for op in plan.ops if op.wave == norm.wave and op is not norm] == ["gate"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "deepseek_v3"])
def test_the_logits_are_those_of_a_bucket_that_folds_none(family, tmp_path):
    with mpkspec.load(write_spec(tmp_path, *FAMILIES[family]), "random", "cpu", sms=5) as model:
        tokens = some_tokens(20, model._lowered.graph.vocabulary)
        plain = model.logits(tokens, kind="rows2048")
        for bucket in ("rows32", "rows128"):
            ops = model._engine.backend.program(bucket).plan.ops
            assert any(getattr(op.core, "mean_parts", None) for op in ops)
            np.testing.assert_allclose(model.logits(tokens, kind=bucket), plain, atol=2e-4)
