"""The position as a value, `floor`, slices, and experts that apply their own weight."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import mpkspec
from mpkspec import SpecError
from mpkspec.emit.source import emit_source
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower
from tests.buckets import program_of
from tests.test_experts import equal_logits_spec

START = "model:\n  - x: {op: embed, in: tokens, weight: table, rows: 8, size: 8}\n"
ROW = np.arange(8, dtype=np.float32) - 2.5


def logits_of(spec_file, steps, tokens, tensors=None):
    """Of both kinds of step. `x` holds ROW."""
    path = spec_file(f"checkpoint: .\n{START}{steps}")
    tensors = {"table.weight": np.tile(ROW, (8, 1))} | (tensors or {})
    save_file(tensors, path.with_name("model.safetensors"))
    with mpkspec.load(path, device="cpu", max_context=tokens) as model:
        return [model.logits([0] * tokens, kind=kind) for kind in ("prefill", "decode")]


def test_floor_of_values_and_of_the_position(spec_file):
    expected = np.floor(ROW) + (np.arange(90)[:, None] + 1) // 7
    for logits in logits_of(spec_file, "  - logits: floor(x) + floor((positions + 1) / 7)\n", 90):
        assert np.array_equal(logits, expected)


def test_a_slice(spec_file):
    for logits in logits_of(spec_file, "  - logits: {op: slice, in: x, start: 3, size: 5}\n", 2):
        assert np.array_equal(logits, [ROW[3:]] * 2)


def test_the_parts_of_a_linear_add_its_bias_once(spec_file):
    step = "{op: linear, in: x, weight: w, size: 8, bias: true, parts: 2, part: %d}"
    steps = f"  - a: {step % 0}\n  - b: {step % 1}\n  - logits: a + b\n"
    tensors = {"w.weight": np.tile(np.eye(8, dtype=np.float32), 2), "w.bias": ROW + 1}
    for logits in logits_of(spec_file, steps, 2, tensors):
        assert np.array_equal(logits, [3 * ROW + 1] * 2)


def test_layers_that_differ_in_the_start_of_a_slice_share_their_code(spec_file):
    path = spec_file(f"""\
params: {{layers: 4}}
{START}\
  - all: {{op: linear, in: x, weight: all, size: 80}}
  - all: tanh(all)
  - repeat: layers
    steps:
      - own: {{op: slice, in: all, start: layer * 8, size: 8}}
      - x: {{op: linear, in: x * own, weight: mix.$layer, size: 8}}
  - logits: {{op: linear, in: x, weight: head, size: 8}}
""")
    programs = (program_of(lower(path, {"layers": count}), "decode", 4) for count in (4, 10))
    few, many = (emit_source(program, H100).listing.text.count("pick<") for program in programs)
    assert few == many > 0


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("y: log(positions + 2)", "has no size"),
        ("y: x * tokens", "needs values or float32 numbers"),
        ("y: {op: slice, in: x, start: 4, size: 5}", "ends after column 9, but `in` has 8"),
        ("y: {op: slice, in: x, start: -1, size: 5}", "`start` must be greater than or equal to 0"),
    ],
)
def test_a_mistake(spec_file, step, words):
    with pytest.raises(SpecError, match=words):
        lower(spec_file(f"{START}  - {step}\n  - logits: x\n"))


def test_an_expert_that_applies_its_own_weight(tmp_path):
    text = (path := equal_logits_spec(tmp_path)).read_text()
    text = text.replace("route: chosen\n", "route: chosen\n      weight_as: share\n")
    path.write_text(text.replace("in: x, weight: out", "in: x * share + 1, weight: out"))
    with mpkspec.load(path, device="cpu") as model:
        for kind in ("prefill", "decode"):
            assert model.logits([0, 1], kind=kind).tolist() == [[1.25, 1.25, 0, 0]] * 2
    path.write_text(text.replace("weight_as: share", "weight_as: normalize"))
    with pytest.raises(SpecError, match="`normalize` is already a param"):
        lower(path)
