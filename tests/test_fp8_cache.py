"""A KV cache in FP8: its accuracy, its scales from a checkpoint, and how it is asked for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import mpkspec
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.errors import InputError
from mpkspec.ir.cost import cached_token_bytes
from mpkspec.lower.pipeline import lower, with_format_overrides
from tests import plain, reference
from tests.buckets import engine_of, in_every_bucket
from tests.families import DIVISIBLE
from tests.shapes import WIDE_HEADS, some_tokens

FP8_CACHE = with_format_overrides((), None, "fp8")
SPELLINGS = {
    "none": ({}, (1, 1)),
    "compressed-tensors": ({"k_scale": [0.3], "v_scale": [0.004]}, (0.3, 0.004)),
    "modelopt": ({"k_proj.k_scale": 0.3, "v_proj.v_scale": 1.7}, (0.3, 1.7)),
    "one-for-both": ({"kv_scale": 0.07}, (0.07, 0.07)),
    "for-each-head": ({"k_scale": [[[0.1]], [[0.3]]], "v_scale": [[[0.7]], [[0.2]]]}, (0.3, 0.7)),
}


def save_with_scales(folder, scales):
    """Each layer's are those given, times one more than its number."""
    model = reference.initialise(*DIVISIBLE["divisible-qwen3"])
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for layer in range(model.config.num_hidden_layers):
        for name, scale in scales.items():
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale) * (layer + 1)
    save_file(tensors, folder / "model.safetensors")
    return model


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_against_transformers_that_rounds_likewise(tmp_path, spelling):
    stored, scales = SPELLINGS[spelling]
    model, tokens = save_with_scales(tmp_path, stored), some_tokens(23, 100)
    exact = reference.logits(model, tokens)

    def scales_of(module):
        return torch.tensor(scales) * (module.layer_idx * bool(stored) + 1)

    with reference.fp8_cache(scales_of):
        expected = reference.logits(model, tokens)
    assert reference.error(expected, exact) > 1e-2
    ranks = 2 if spelling == "modelopt" else 1
    with mpkspec.load(tmp_path, device="cpu", kv_cache="fp8", tensor_parallel=ranks) as ours:
        for kind in ("decode", "rows32"):
            assert reference.error(ours.logits(tokens, kind=kind), expected) < 1e-4
    with mpkspec.load(tmp_path, device="cpu") as unscaled:
        assert reference.error(unscaled.logits(tokens), exact) < 1e-4


def test_a_scale_of_two_holds_64_as_32(tmp_path):
    (tmp_path / "model.yaml").write_text(
        "checkpoint: .\nkv_cache: fp8\nmodel:\n"
        "  - x: {op: embed, in: tokens, weight: words, rows: 1, size: 1}\n"
        "  - k: {op: linear, in: x, weight: attn.k_proj, size: 1}\n"
        "  - logits: {op: attention, q: x, k: k, v: k * 1, head_dim: 1}\n"
    )
    tensors = {"words.weight": [[1.0]], "attn.k_proj.weight": [[64.0]], "attn.kv_scale": 2.0}
    save_file({n: torch.tensor(t) for n, t in tensors.items()}, tmp_path / "model.safetensors")
    with mpkspec.load(tmp_path / "model.yaml", device="cpu") as model:
        assert model.logits([0, 0], kind="decode").tolist() == [[64], [64]]
        words = model._engine.backend.state.pages.data
    code = torch.tensor(32.0).to(torch.float8_e4m3fn).view(torch.uint8).item()
    assert words[words > 0].tolist() == [257 * code] * 2


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_scale_that_is_no_positive_number_is_named(tmp_path, scale):
    save_with_scales(tmp_path, {"v_scale": scale})
    with pytest.raises(InputError, match=r"layers\.0\.self_attn\.v_scale` is not a positive"):
        mpkspec.load(tmp_path, device="cpu", kv_cache="fp8").logits([1])


def test_every_kind_of_head_but_a_latent_is_halved(caplog):
    lowered, tokens = lower(WIDE_HEADS, FP8_CACHE), some_tokens(30, 211)
    assert "a latent cache" in caplog.text
    sizes = cached_token_bytes(lowered.plan.graph.source)
    assert sizes == {None: 2 * 576 + 2 * 2 * 512, 27: 4 * (21 + 6 + 35), 23: 4 * 2 * 64}
    expected = plain.Evaluation(lowered.used, RandomWeights(0), tokens).logits
    for name, logits in in_every_bucket(engine_of(lowered, 3), tokens, 5).items():
        assert reference.error(logits, expected[-len(logits) :]) < 1e-4, name


def test_the_option_takes_the_place_of_the_specs_own(tmp_path, cli):
    (spec := tmp_path / "own.yaml").write_text("extends: qwen3-0.6b\nkv_cache: fp8\n")

    def floor(*options):
        options = *options, "--set", "num_hidden_layers=1", "--json"
        return json.loads(cli("check", *options)[1])["bytes_per_cached_token"]

    assert floor(spec) == floor("qwen3-0.6b", "--kv-cache", "fp8") == 2 * 8 * 128
    assert floor(spec, "--kv-cache", "bf16") == floor("qwen3-0.6b") == 4 * 8 * 128
    status, _, message = cli("check", spec, "--kv-cache", "int8")
    assert status and "the KV cache is bf16 or fp8, not" in message


def test_verify_says_that_it_does_not_round(tmp_path, cli):
    save_with_scales(tmp_path, {})
    status, _, message = cli("verify", tmp_path, "--kv-cache", "fp8")
    assert not status and "without rounding the KV cache" in message
