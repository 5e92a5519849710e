"""With many rows, the matmuls that make q, k and v also finish each head, and append it."""

import numpy as np
import pytest

from mpkspec.ir.cores.head_gemm import HeadGemm
from mpkspec.lower.pipeline import lower
from tests import reference
from tests.buckets import engine_of, program_of
from tests.shapes import some_tokens

FOLDED = ["q_proj", "k_proj", "v_proj", "attention"]
APART = ["q_proj", "k_proj", "v_proj", "q", "append", "attention"]


@pytest.mark.parametrize(
    ("bucket", "overrides", "names"),
    [
        ("rows128", {}, FOLDED),
        ("rows2048", {"head_dim": 64}, FOLDED),
        ("rows32", {}, APART),  # a thin matmul spreads a head over several SMs
        ("rows128", {"head_dim": 96}, APART),
        ("rows128", {"head_dim": 256}, APART),
    ],
)
def test_which_ops_come_before_attention(bucket, overrides, names):
    plan = program_of(lower("qwen3-0.6b", {"num_hidden_layers": 3} | overrides), bucket, 132).plan
    layer = [op.name for op in plan.ops if op.main.origin.layer == 1]
    assert layer[layer.index("q_proj") : layer.index("attention") + 1] == names


@pytest.mark.parametrize(("bucket", "count"), [("rows128", 3), ("rows2048", 0)])
def test_a_prompt_has_no_registers_for_it_beside_quantised_weights(bucket, count):
    plan = program_of(lower("qwen3-8b-fp8", {"num_hidden_layers": 1}), bucket, 132).plan
    assert sum(isinstance(op.core, HeadGemm) for op in plan.ops) == count


ROPE = "op: rope, head_dim: 64, frequencies: {rope_theta: 100}"
SPEC = """\
{sections}
model:
  - x: {{op: embed, in: tokens, weight: table, rows: 100, size: 96}}
  - q: {{op: linear, in: x, weight: q, size: 128, bias: true}}
  - k: {{op: linear, in: x, weight: k, size: 128}}
  - v: {{op: linear, in: x, weight: v, size: 128}}
  - {step}
  - y: {{op: attention, q: q, k: k, v: {value}, head_dim: 64}}
  - logits: {{op: linear, in: {last}, weight: head, size: 100}}
"""


@pytest.mark.parametrize(
    ("changes", "folded"),
    [
        ({}, {"q", "k", "v"}),
        ({"step": f"k: {{in: k, {ROPE}}}"}, {"k", "v"}),
        ({"last": "y + v"}, {"q"}),  # so the values must be in memory too
        ({"value": "k"}, {"q"}),
        ({"sections": "kv_cache: fp8"}, {"q"}),
        # The matmul takes a norm of both heads, and has no room for a group of another size.
        (
            {"step": f"q: {{op: rms_norm, in: q, weight: n, eps: 1e-5}}\n  - q: {{in: q, {ROPE}}}"},
            {"q", "k", "v"},
        ),
    ],
)
def test_the_logits_are_those_of_a_bucket_that_folds_none(tmp_path, changes, folded):
    parts = {"sections": "", "step": f"q: {{in: q, {ROPE}}}", "value": "v", "last": "y"}
    (spec := tmp_path / "model.yaml").write_text(SPEC.format(**parts | changes))
    lowered, tokens = lower(spec), np.array(some_tokens(40, 100))
    engine = engine_of(lowered, 5)
    expected = engine.teacher_force(tokens, "rows32", 0)[0]
    for bucket in ("rows128", "rows2048"):
        ops = engine.backend.program(bucket).plan.ops
        assert {op.name for op in ops if isinstance(op.core, HeadGemm)} == folded
        assert reference.error(engine.teacher_force(tokens, bucket, 0)[0], expected) < 1e-4
