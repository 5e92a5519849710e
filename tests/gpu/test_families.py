"""Every family, and specs of no family, through the GPU accuracy gate."""

from contextlib import closing

import numpy as np
import pytest

import mpkspec
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.device.open import open_executor
from mpkspec.lower.pipeline import lower
from mpkspec.trace.file import load_trace
from tests import plain
from tests.families import FAMILIES, TOKENS
from tests.gpu import gate
from tests.random_specs import SEEDS, write_random_spec
from tests.shapes import REAL, some_tokens, write_spec
from tests.test_experts import UNUSUAL_EXPERTS, equal_logits_spec, unusual_experts_spec


@pytest.mark.parametrize("name", FAMILIES)
def test_awkward_shapes(family_checkpoint, name):
    folder, tokens = family_checkpoint(name), some_tokens(TOKENS, 331)
    assert max(gate.ratios_from_files(folder, folder, tokens)) <= gate.GATE


@pytest.mark.parametrize("sms", [1, 7])
def test_experts_on_few_sms(family_checkpoint, sms):
    folder, tokens = family_checkpoint("gpt_oss"), some_tokens(TOKENS, 331)
    assert max(gate.ratios_from_files(folder, folder, tokens, sms=sms)) <= gate.GATE


@pytest.mark.parametrize("name", REAL)
def test_four_layers_at_full_width(tmp_path, name):
    family, params = REAL[name]
    params = params | {"num_hidden_layers": 4}
    spec, tokens = write_spec(tmp_path, family, params), some_tokens(203, 32000)
    assert max(gate.ratios_in_memory(spec, tokens, params)) <= gate.GATE


@pytest.mark.parametrize(("head_dim", "window"), [(64, 1), (64, 150), (256, 65), (96, 600)])
def test_windows_across_pages(tmp_path, head_dim, window):
    params = FAMILIES["mistral"][1] | {"head_dim": head_dim, "sliding_window": window}
    params["max_position_embeddings"] = 1000
    spec, tokens = write_spec(tmp_path, "mistral", params), some_tokens(907, 331)
    assert max(gate.ratios_in_memory(spec, tokens, params)) <= gate.GATE


def assert_near_a_plain_evaluation(lowered, seed, sms, steps):
    """transformers has no such models, so a plain evaluation in bfloat16 sets the bound."""
    weights, tokens = RandomWeights(seed), some_tokens(75, lowered.graph.vocabulary)
    with closing(open_executor(lowered, "cuda", sms, 10)) as executor:
        executor.load(weights)
        ours = gate.run_steps(executor, tokens, steps(executor.kinds))
    for logits, experts in ours.values():
        exact, rounded = (
            plain.Evaluation(lowered.used, weights, tokens, experts, bf16) for bf16 in (False, True)
        )
        for route, chosen in exact.forced.items():
            gate.assert_near_the_top(chosen, rounded.ranks[route], exact.ranks[route])
        assert gate.ratio(logits, rounded.logits, exact.logits) <= gate.GATE


@pytest.mark.parametrize("seed", SEEDS)
def test_random_specs(tmp_path, seed):
    def steps(kinds):
        rarer = [kind for kind in kinds if kind not in gate.STEPS]
        return [*gate.STEPS, rarer[seed // 3 % len(rarer)]]

    lowered = lower(write_random_spec(tmp_path, seed))
    assert_near_a_plain_evaluation(lowered, seed, (None, 1, 7)[seed % 3], steps)


@pytest.mark.parametrize("name", UNUSUAL_EXPERTS)
def test_unusual_experts(spec_file, name):
    lowered = lower(spec_file(unusual_experts_spec(name)))
    assert_near_a_plain_evaluation(lowered, 0, None, lambda kinds: ["decode", "batch8"])


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("qwen3_moe", "schedule: {handoff: counters, attention_parts: 3}"),
        ("gemma2", "schedule: {register_tiles: 8, ring_tiles: 3, tiles_in_flight: 13}"),
        ("gpt_oss", "schedule: {register_tiles: 8, attention_parts: 64}\nquantize: {format: fp8}"),
    ],
)
def test_other_schedules(tmp_path, spec_file, name, sections):
    spec = spec_file(f"extends: {write_spec(tmp_path, *FAMILIES[name])}\n{sections}", "own.yaml")
    assert_near_a_plain_evaluation(lower(spec), 0, None, lambda kinds: ["decode"])


def test_equal_router_logits(tmp_path):
    with mpkspec.load(equal_logits_spec(tmp_path), device="cuda") as model:
        for step in gate.STEPS:
            assert model.logits([0, 1], kind=step).tolist() == [[0.25, 0.25, 0, 0]] * 2


def test_experts_are_traced_and_ignore_what_memory_held(family_checkpoint, device, tmp_path):
    prompt = some_tokens(11, 331)
    with mpkspec.load(family_checkpoint("qwen3_moe"), device="cuda", deadline_s=2) as model:
        executor, expected = model._executor, model.generate(prompt, 9).token_ids
        device.fill(executor.launcher.arguments["activations"], executor.activation_bytes, 0xFF)
        executor.launcher.steps_per_launch = 3
        assert model.generate(prompt, 9, trace=tmp_path / "t").token_ids == expected
        _, experts = executor.teacher_force(np.array(prompt), "prefill")
    decode, prefill = (timeline.steps for timeline in load_trace(tmp_path / "t").timelines)
    assert np.array_equal(prefill.experts.reshape(16, 6)[:11], experts)
    assert decode.experts.shape == (8, 1, 6) and len(np.unique(decode.experts, axis=0)) > 1
