"""Routes and experts, on the NumPy backend."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import mpkspec
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.emit.source import emit_source
from mpkspec.emit.tables import fetch_table
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower
from mpkspec.lower.schedule.verify import VerifyError, verify
from mpkspec.trace.file import load_trace
from mpkspec.trace.format import BEGAN, READY, STARVED
from mpkspec.trace.step import State, Step
from mpkspec.tui.captions import task_details
from mpkspec.tui.look import DARK
from tests import plain, reference
from tests.buckets import program_of
from tests.families import FAMILIES
from tests.shapes import some_tokens, write_spec

SHARED_EXPERT = """\
extends: model.yaml
params: {qkv_bias: true}
blocks:
  qk_norm: []
  mixture:
    - scores: {op: linear, in: h, weight: gate, size: num_experts}
    - chosen: {op: route, in: scores, top: num_experts_per_tok}
    - routed:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: moe_intermediate_size}}
    - {use: gated_mlp, prefix: shared_expert, let: {mlp_size: 29}}
    - share: {op: linear, in: h, weight: shared_expert_gate, size: 1}
    - out: routed + sigmoid(share) * out
"""


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path, *FAMILIES["qwen3_moe"])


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


def test_a_shared_expert_and_a_dense_first_layer_match_transformers(tmp_path, spec_file):
    """Qwen2-MoE, which does not ship, has both."""
    params = FAMILIES["qwen3_moe"][1] | {"mlp_only_layers": [0], "norm_topk_prob": False}
    theirs = reference.initialise("qwen2_moe", params | {"shared_expert_intermediate_size": 29})
    theirs.save_pretrained(tmp_path)
    write_spec(tmp_path, "qwen3_moe", params)
    tokens = some_tokens(30, 331)
    with mpkspec.load(spec_file(SHARED_EXPERT), tmp_path, "cpu", sms=7) as model:
        assert reference.error(model.logits(tokens), reference.logits(theirs, tokens)) < 1e-4
        names = {op.name for op in model._lowered.plan.ops}
    assert {"mlp.down_proj", "experts.down_proj", "shared_expert.down_proj+combine"} <= names


def test_a_nan_score_reaches_the_logits(tmp_path):
    path = equal_logits_spec(tmp_path)
    path.write_text(path.read_text().replace("in: scores,", "in: log(-scores), softmax: false,"))
    with mpkspec.load(path, device="cpu") as model, pytest.raises(mpkspec.RunError, match="NaN"):
        model.generate([1], 2)


def test_the_floor_counts_the_chosen_experts_and_a_window():
    lowered = lower("qwen3-30b-a3b", ["num_hidden_layers=1"])
    unchosen, unused_rows = (128 - 8) * 3 * 768 * 2048, (151936 - 1) * 2048
    read = lowered.graph.parameters - unchosen - unused_rows
    assert floor_bytes(lowered.plan.graph.source, 0) == 2 * read
    graph = lower("mistral", ["num_hidden_layers=1", "sliding_window=100"]).graph
    assert floor_bytes(graph, 5000) - floor_bytes(graph, 0) == 99 * 2 * 1024 * 2


def test_the_verifier_catches_a_loader_that_waits_for_the_wrong_route(spec):
    program = program_of(lower(spec), "decode", 7)
    first, second = program.choice_events
    wrong = {first: program.choice_events[first], second: program.choice_events[first]}
    with pytest.raises(VerifyError, match="the loader of `gate_proj"):
        verify(replace(program, choice_events=wrong))


def test_loaders_wait_for_every_worker_of_a_long_prompts_sort():
    program = program_of(lower("qwen3-30b-a3b", ["num_hidden_layers=1"]), "rows2048", H100.sms)
    (sort,) = (op.core for op in program.plan.ops if op.core.name == "sort")
    fetches = fetch_table(program, emit_source(program, H100))
    assert sort.workers > 1
    assert set(fetches["pairs_event_count"][fetches["pairs_event"] > 0]) == {sort.workers}


def test_the_chosen_experts_are_in_the_trace_and_its_views(spec, cli, tmp_path):
    path, prompt = tmp_path / "t.mpktrace", some_tokens(5, 331)
    with mpkspec.load(spec, device="cpu", sms=7) as model:
        new = model.generate(prompt, 4, trace=path).token_ids
        _, experts = model._engine.teacher_force(np.array(prompt + new[:-1]), "decode")
    decode, prefill = load_trace(path).timelines
    assert np.array_equal(prefill.steps.experts[0, :5], experts[:5])
    assert np.array_equal(decode.steps.experts[:, 0], experts[5:])

    last = " ".join(map(str, experts[-1, 3:]))
    assert json.loads(cli("report", path, "--json")[1])["experts"][1]["experts"] == last
    assert last in cli("report", path, "--by", "experts")[1]
    names = [op.name for op in decode.manifest.ops]
    for name, words in (
        ("route", "chooses experts {} {} {},".format(*experts[-1])),
        ("gate_proj+up_proj", f"runs expert {experts[-1, 0]},"),
    ):
        task = decode.tasks.of_op(names.index(name)).start
        assert words in task_details(Step(decode, 2), task, DARK).plain
    assert cli("graph", path, "-o", tmp_path / "g.dot")[0] == 0
    assert (tmp_path / "g.dot").read_text().count("gate_proj+up_proj, for 3 experts") == 1


def test_the_simulator_loads_no_expert_before_it_is_chosen(cli, tmp_path):
    path = tmp_path / "t.mpktrace"
    assert cli("simulate", "qwen3-30b-a3b", "--set", "num_hidden_layers=2", "-o", path)[0] == 0
    (timeline,) = load_trace(path).timelines
    names, times = [op.name for op in timeline.manifest.ops], timeline.steps.times[0]
    first_experts, o_proj = (
        times[timeline.tasks.of_op(names.index(name))] for name in ("gate_proj+up_proj", "o_proj")
    )
    assert first_experts[:, STARVED].min() > 8000 and o_proj[:, STARVED].max() < 1000


def _mixture(name, *steps):
    return f"  - {name}: {{op: experts, route: r, prefix: {name}.$expert, steps: {list(steps)}}}\n"


def _linear(name, size, **more):
    return {name: {"op": "linear", "in": "x", "weight": name, "size": size, **more}}


UNUSUAL_EXPERTS = {
    "a bias and a single column": _mixture(
        "y", _linear("g", 1), _linear("d", 8, bias=True), {"e": "d * sigmoid(g)"}
    ),
    "a sum in the next one's input": (
        _mixture(
            "a", _linear("u", 8), {"u": {"op": "rms_norm", "in": "u", "weight": "n", "eps": 1}}
        )
        + _mixture("y", _linear("u", 9, **{"in": "a"}), _linear("d", 8, **{"in": "silu(u)"}))
    ),
    "two sums in one product": (
        _mixture("a", _linear("d", 8)) + _mixture("b", _linear("d", 8)) + "  - y: a + b\n"
    ),
}


def unusual_experts_spec(name):
    return (
        "model:\n  - x: {op: embed, in: tokens, weight: table, rows: 30, size: 8}\n"
        f"  - r: {{op: route, in: x, top: 2}}\n{UNUSUAL_EXPERTS[name]}"
        "  - logits: {op: linear, in: y, weight: head, size: 30}\n"
    )


@pytest.mark.parametrize("name", UNUSUAL_EXPERTS)
def test_unusual_experts(spec_file, name):
    path = spec_file(unusual_experts_spec(name))
    tokens = some_tokens(9, 30)
    with mpkspec.load(path, device="cpu", sms=3) as model:
        expected = plain.Evaluation(model._lowered.used, RandomWeights(0), tokens).logits
        for step in ("decode", "rows32"):
            assert reference.error(model.logits(tokens, kind=step), expected) < 1e-4
        program = model._engine.backend.program("rows32")
        assert "sort" in [op.core.name for op in program.plan.ops]
        assert "experts/sort.cuh" in emit_source(program, H100).listing.text


def test_a_wait_for_a_route_is_not_called_starvation(cli, tmp_path):
    """On a GPU only the loader polls a route, so the task is stamped as ready, and then starved."""
    path = tmp_path / "t.mpktrace"
    assert cli("simulate", "qwen3-30b-a3b", "--set", "num_hidden_layers=1", "-o", path)[0] == 0
    (timeline,) = load_trace(path).timelines
    names, times = [op.name for op in timeline.manifest.ops], timeline.steps.times[0].copy()
    task = timeline.tasks.of_op(names.index("gate_proj+up_proj")).start
    waiting = Step(timeline, 0).spent[task, State.WAITING]
    times[task, STARVED] += times[task, READY] - times[task, BEGAN]
    times[task, READY] = times[task, BEGAN]
    timeline = replace(timeline, steps=replace(timeline.steps, times=times[None]))
    assert Step(timeline, 0).spent[task, State.WAITING] == waiting > 1000
