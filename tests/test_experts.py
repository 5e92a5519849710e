"""Routes and experts, on the NumPy executor."""

import numpy as np
from safetensors.numpy import save_file

import mpkspec


def equal_logits_spec(folder):
    """Four experts with equal scores. Expert i gives a one in column i, so logits are weights."""
    tensors = {"table.weight": np.ones((4, 1)), "router.weight": np.ones((4, 1))}
    tensors |= {f"experts.{i}.out.weight": np.eye(4)[:, [i]].copy() for i in range(4)}
    save_file(tensors, folder / "model.safetensors")
    (folder / "spec.yaml").write_text("""\
checkpoint: .
params: {normalize: false}
model:
  - x: {op: embed, in: tokens, weight: table, rows: 4, size: 1}
  - scores: {op: linear, in: x, weight: router, size: 4}
  - chosen: {op: route, in: scores, top: 2, normalize: normalize}
  - logits:
      op: experts
      route: chosen
      prefix: experts.$expert
      steps:
        - out: {op: linear, in: x, weight: out, size: 4}
""")
    return folder / "spec.yaml"


def test_equal_router_logits(tmp_path):
    for normalize, weight in ((False, 0.25), (True, 0.5)):
        options = {"device": "cpu", "overrides": {"normalize": normalize}}
        with mpkspec.load(equal_logits_spec(tmp_path), **options) as model:
            assert model.logits([0, 1]).tolist() == [[weight, weight, 0, 0]] * 2
