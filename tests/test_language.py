"""What a valid spec means."""

import codecs
import json
import re

import jsonschema
import pytest
import yaml

import mpkspec
from mpkspec import SpecError
from mpkspec.lower.pipeline import lower
from mpkspec.schema.spec import shipped_specs
from mpkspec.tools.json_schema import json_schema
from mpkspec.trace.profile import load_profile
from tests.buckets import program_of
from tests.shapes import UNUSUAL

START = "model:\n  - x: {op: embed, in: tokens, weight: table, rows: 10, size: 8}\n"
END = "  - logits: {op: linear, in: x, weight: head, size: 10}\n"


def fused(lowered):
    ops = (op for op in lowered.plan.ops[:-2] if op.name != "plan")
    return [[value.name for value in op.members] for op in ops]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("smollm2-135m", 134_515_008),
        ("qwen3-0.6b", 596_049_920),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen3-8b", 8_190_735_360),
    ],
)
def test_shipped_specs_have_the_published_parameter_counts(name, parameters):
    assert lower(name).graph.parameters == parameters


def test_the_json_schema_states_only_the_defaults_that_every_model_gets():
    settings = json_schema()["$defs"]["Tuning"]["properties"]
    stated = {key: setting["default"] for key, setting in settings.items() if "default" in setting}
    assert "ring_tiles" in stated
    for name in ("qwen3-0.6b", "qwen3-8b"):
        assert stated.items() <= lower(name, {"num_hidden_layers": 8}).tuning.model_dump().items()


def test_scalars_follow_yaml_1_2(spec_file):
    text = "params: {a: 1e-6, b: no, c: 010, d: 1_000, e: '32', f: ~, g: 0x10, h: True}\n"
    values = lower(spec_file(text + START + END)).spec.values
    assert values == {
        "a": 1e-6,
        "b": "no",
        "c": 10,
        "d": 1000,
        "e": 32,
        "f": None,
        "g": 16,
        "h": True,
    }


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n# caf\u00e9 \U0001f525\n{text}\n\n".encode(),
    ],
)
def test_a_file_means_the_same_however_it_is_saved(tmp_path, save):
    path = tmp_path / "my spec.yaml"
    path.write_bytes(save(UNUSUAL.read_text()))
    assert fused(lower(path)) == fused(lower(UNUSUAL))
    assert lower(path).graph.parameters == lower(UNUSUAL).graph.parameters


def test_extends_merges_mappings_and_recomputes_defaults(spec_file):
    spec_file("extends: llama\nparams: {hidden_size: 64, num_hidden_layers: 1}", "base.yaml")
    path = spec_file("extends: base.yaml\nparams: {rope_parameters: {rope_theta: 5}}")
    spec = lower(path, ["num_attention_heads=4"]).spec
    assert spec.values["head_dim"] == 16
    assert spec.values["rope_parameters"] == {"rope_type": "default", "rope_theta": 5}
    assert [source.path.name for source in spec.sources] == ["spec.yaml", "base.yaml", "llama.yaml"]


def test_a_block_can_be_replaced(spec_file):
    text = """\
extends: llama
params: {hidden_size: 64, num_hidden_layers: 2}
blocks:
  mlp:
    - out: {op: linear, in: relu(h), weight: only, size: hidden_size}
"""
    graph = lower(spec_file(text)).graph
    assert [name for name in graph.tensors if "mlp" in name] == [
        f"model.layers.{layer}.mlp.only.weight" for layer in (0, 1)
    ]
    origin = graph.tensors["model.layers.1.mlp.only.weight"].origin
    assert (origin.span.line, origin.layer) == (5, 1)
    assert [caller.text for caller in origin.callers] == ["mlp"]


def test_a_new_name_may_be_used_from_anywhere_in_the_chain(spec_file):
    middle = """\
extends: smollm2-135m
params: {f: 1, b: 2, c: 3, d: 4, e: true, head_dim: {default: 64 * f}}
functions: {scaled(t): t * b}
blocks:
  extra:
    - weight: h * c
    - out: {op: linear, in: weight, weight: w$d, size: hidden_size}
"""
    spec_file(middle, "middle.yaml")
    top = """\
extends: middle.yaml
blocks: {mlp: [{use: extra}, {if: e, steps: [{out: scaled(out)}]}]}
"""
    assert "model.layers.0.mlp.w4.weight" in lower(spec_file(top)).graph.tensors


def test_null_takes_rope_scaling_back():
    keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    plain = {"rope_type": "default", **dict.fromkeys(keys)}
    assert lower("llama-3.2-1b", {"rope_parameters": plain, "num_hidden_layers": 1})


def test_layers_can_differ(spec_file):
    text = f"""\
params: {{kinds: [wide, none, narrow], sizes: {{wide: 32, narrow: 4}}}}
{START}\
  - repeat: 3
    prefix: l$layer
    let: {{kind: "kinds[layer]"}}
    steps:
      - if: kind != 'none'
        steps:
          - x: {{op: linear, in: x, weight: $kind, size: "sizes[kind]"}}
        else:
          - x: x * 2
{END}"""
    graph = lower(spec_file(text)).graph
    shapes = {name: tensor.shape for name, tensor in graph.tensors.items()}
    assert shapes["l0.wide.weight"] == (32, 8) and shapes["l2.narrow.weight"] == (4, 32)
    assert list(graph.branches.values()) == [(2, 1)]


def test_a_llama_layer_is_five_waves():
    lowered = lower("qwen3-0.6b")
    assert [(op.name, op.wave) for op in lowered.plan.ops[7:14]] == [
        *[(name, 5) for name in ("q_proj", "k_proj", "v_proj")],
        *zip(("attention", "o_proj", "gate_proj+up_proj", "down_proj"), range(6, 10), strict=True),
    ]


def test_fusion_goes_by_rule_and_not_by_name(spec_file):
    steps = """\
  - n: {op: rms_norm, in: x, weight: n, eps: 1e-6}
  - a: {op: linear, in: n, weight: a, size: 8}
  - b: {op: linear, in: n, weight: b, size: 8, bias: true}
  - y: tanh(b) - a
  - x: {op: rms_norm, in: y, weight: m, eps: 1e-6, group: 4}
  - unread: {op: linear, in: x, weight: c, size: 8}
"""
    lowered = lower(spec_file(START + steps + END))
    assert fused(lowered) == [["x", "n", "b", "a", "y"], ["x"], ["logits"]]
    assert [refusal.value.name for refusal in lowered.plan.graph.refusals] == ["y", "x"]


def test_a_long_chain_of_squares_stays_small(spec_file):
    """Written out as a tree, it would have 2 ** 300 leaves."""
    lowered = lower(spec_file(START + "  - {repeat: 300, steps: [{x: x * x}]}\n" + END))
    assert len(str(lowered.graph)) < 100_000
    assert 2 < len(program_of(lowered, "decode", 4).tasks) < 50


@pytest.mark.parametrize("path", [*shipped_specs().values(), UNUSUAL], ids=lambda path: path.stem)
def test_the_json_schema_accepts_specs(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), json_schema())


@pytest.mark.parametrize("mistake", [("weight: head", "wieght: head"), ("model", "modle")])
def test_the_json_schema_rejects_a_misspelt_key(mistake):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load((START + END).replace(*mistake)), json_schema())


def test_the_json_schema_describes_every_key():
    def undescribed(node):
        if isinstance(node, dict):
            yield from (k for k, v in node.get("properties", {}).items() if not v["description"])
        for child in node.values() if isinstance(node, dict) else node:
            yield from undescribed(child) if isinstance(child, dict | list) else ()

    assert list(undescribed(json_schema())) == []


def test_a_shape_error_shows_both_values_and_their_lines(spec_file):
    steps = """\
  - v: {op: linear, in: x, weight: v, size: 4}
  - x: {op: attention, q: x, k: x, v: v, head_dim: 4}
"""
    with pytest.raises(SpecError) as raised:
        lower(spec_file(START + steps + END))
    notes = [(span.line, note) for span, note in raised.value.diagnostics[0].notes]
    assert notes == [(3, "`v` has 4 columns"), (2, "`x` has 8 columns")]


def test_check_says_what_an_unfused_norm_costs(cli):
    """OLMo 2's norm across all heads is a task of its own, between two hand-offs."""
    costs = {}
    for family in ("llama", "olmo2"):
        edges = json.loads(cli("check", family, "--set", "num_hidden_layers=10", "--json")[1])
        costs[family] = sum(edge["cost_us"] for edge in edges["not_fused"])
    profile = load_profile("h100")
    each_us = (profile.handoff_ns + profile.cores["rowwise"].task_ns) / 1e3
    assert costs["olmo2"] - costs["llama"] == pytest.approx(10 * each_us)
    text = cli("check", "olmo2", "--set", "num_hidden_layers=10")[1]
    assert re.search(
        r"[1-9][0-9.]+ µs +10 x q \(olmo2.yaml:\d+\) into a .*one head at a time", text
    )


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gpt_neox", "phi3"])
def test_norms_and_splits_add_no_hand_off_to_a_layer(family):
    two, three = (lower(family, {"num_hidden_layers": n}).plan.ops[-1].wave for n in (2, 3))
    assert three - two == (3 if family == "gpt_neox" else 5)


def test_a_context_past_the_learned_positions_is_refused():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "max_position_embeddings": 20}
    with pytest.raises(mpkspec.InputError, match="21 is beyond the 20 learned positions"):
        mpkspec.load("gpt2", device="cpu", max_context=21, overrides=sizes)
