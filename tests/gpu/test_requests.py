"""Long contexts, sampling and a kept cache, on a GPU."""

from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import save_file

import mpkspec
from mpkspec.engine.request import Request
from mpkspec.ir.sampling import Sampling
from mpkspec.trace.file import load_trace
from tests.families import FAMILIES
from tests.gpu import gate
from tests.shapes import AWKWARD, some_tokens, write_spec

LONG = {
    "group of 7, sinks": ("gpt_oss", {"head_dim": 64}, 700, None),
    "a long window, a soft cap": ("gemma2", {"head_dim": 256, "sliding_window": 500}, 900, None),
    "group of 12 on 7 SMs": (
        "llama-llama3-rope",
        {"num_attention_heads": 12, "hidden_size": 72},
        300,
        7,
    ),
    "no groups": ("gpt_neox", {"hidden_size": 240}, 1500, None),
}


@pytest.mark.parametrize("name", LONG)
def test_split_attention(tmp_path, name):
    """From the first token on, so also where most parts are empty."""
    entry, changes, count, sms = LONG[name]
    family, params = FAMILIES[entry]
    params = params | changes | {"max_position_embeddings": 2000}
    spec, tokens = write_spec(tmp_path, family, params), some_tokens(count, 331)
    assert max(gate.ratios_in_memory(spec, tokens, params, ["long"], sms)) <= gate.GATE


def test_llama_over_a_long_context():
    assert (
        max(gate.ratios_in_memory("llama-3.2-1b", some_tokens(2100, 49152), steps=["long"]))
        <= gate.GATE
    )


def test_four_layers_of_qwen3_8b_over_32768_tokens(tmp_path, monkeypatch):
    # Given grouped heads in float32, torch would form every score at once.
    monkeypatch.setattr(
        "transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_, **__: False
    )
    spec = tmp_path / "spec.yaml"
    spec.write_text("extends: qwen3-8b\nparams: {num_hidden_layers: 4}\n")
    ratios = gate.ratios_in_memory(spec, some_tokens(32_768 + 64, 49152), steps=["wide, then long"])
    assert max(ratios) <= gate.GATE


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    spec = write_spec(tmp_path_factory.mktemp("model"), *AWKWARD["head-128"])
    with mpkspec.load(spec, device="cuda", deadline_s=2) as loaded:
        yield loaded


def test_generation_changes_kernel_as_the_context_grows(model, tmp_path):
    switch = model._executor.long_from
    prompt = some_tokens(switch - 10, 2049)
    new = model.generate(prompt, 31, trace=tmp_path / "t").token_ids
    assert gate.shortfall(model, prompt, new) <= gate.NEAR_TIE
    steps = {t.kind.name: t.steps for t in load_trace(tmp_path / "t").timelines}
    assert steps["wide"].rows.tolist() == [switch - 11] and steps["long"].position[0] == switch
    positions = [*steps["decode"].position, *steps["long"].position]
    assert positions == list(range(switch - 11, switch + 20))


def test_a_kept_cache_survives_growth_and_a_cancel(model):
    executor, prompt, found = model._executor, np.array(some_tokens(150, 2049)), []
    for grows in (True, False):
        with closing(executor.generate(Request(prompt[:104], 500), None)) as tokens:
            next(tokens)
        longer = Request(prompt, 20_000 - 150, cached=executor.reusable(prompt))
        assert longer.cached == 104 and (executor.pages.count * 64 < longer.max_length) == grows
        with closing(executor.generate(longer, None)) as tokens:
            found.append([next(tokens) for _ in range(20)])
    assert found[0] == found[1]
    assert gate.shortfall(model, prompt.tolist(), found[0]) <= gate.NEAR_TIE


def test_a_stop_string_keeps_the_trace_of_the_steps_that_ran(model, tmp_path):
    new = model.generate([1, 2, 3], 8).token_ids
    stopped = model.generate([1, 2, 3], 9000, stop=f" {new[5]} ", trace=tmp_path / "t")
    assert stopped.finish_reason == "stop" and stopped.token_ids == new[: len(stopped.token_ids)]
    assert 1 <= len(load_trace(tmp_path / "t").timelines[0].steps) < 9000


def test_a_seed_gives_the_same_text_streamed_or_not(model):
    options = {"top_k": 50, "top_p": 0.9, "seed": 7}
    text = model.generate([1, 2, 3], 40, **options).text
    assert "".join(model.stream([1, 2, 3], 40, **options)) == text
    assert model.generate([1, 2, 3], 40, **options | {"seed": 8}).text != text


def _fixed_logits(folder, logits):
    """A spec whose logits are the same after every token, and exact in float32."""
    size = len(logits)
    tensors = {"table.weight": np.zeros((size, 1), np.float32), "logits": logits}
    save_file(tensors, folder / "model.safetensors")
    (folder / "spec.yaml").write_text(
        "checkpoint: .\nweights: {ignore: [table.weight]}\nmodel:\n"
        f"  - x: {{op: embed, in: tokens, weight: table, rows: {size}, size: 1}}\n"
        f"  - logits: {{op: weight, name: logits, size: {size}}}\n"
    )
    return folder / "spec.yaml"


SAMPLINGS = [
    Sampling(1.0),
    Sampling(0.7, 50, 0.9, seed=(1 << 63) + 5),
    Sampling(1.0, 1),
    Sampling(2.0, 3000, seed=1),
    Sampling(1.0, 10**9, 0.5, seed=2),
    Sampling(1.3, 0, 1e-300),
    Sampling(1e-6, seed=3),
    Sampling(1e6, 5, seed=4),
]


@pytest.mark.parametrize("size", [5, 1025, 50257, 151936])
def test_the_device_draws_the_tokens_that_numpy_does(tmp_path, size):
    """tests/test_sampling.py holds NumPy's draws to the exact distribution."""
    logits = np.random.default_rng(size).normal(-20, 3, size).astype(np.float32)
    logits[::3] = np.round(logits[::3])  # ties
    logits[1] = -np.inf
    with mpkspec.load(_fixed_logits(tmp_path, logits), device="cuda", deadline_s=2) as model:
        for sampling in SAMPLINGS:
            request = Request(np.array([0, 1, 2]), 60, sampling=sampling)
            drawn = list(model._executor.generate(request, None))
            assert drawn == [sampling.draw(logits, 3 + i) for i in range(60)], sampling
