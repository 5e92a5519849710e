"""FP8 weights on a GPU: the packed bytes, and the accuracy gate against the dequantised weights."""

from contextlib import closing

import pytest
import torch

import mpkspec
from mpkspec.device.cuda.support import Support
from mpkspec.device.open import open_executor
from mpkspec.errors import InputError
from mpkspec.lower.pipeline import lower
from tests import fp8, reference
from tests.families import FAMILIES, TOKENS
from tests.gpu import gate
from tests.shapes import some_tokens


@pytest.mark.parametrize("source", fp8.SOURCES)
@pytest.mark.parametrize("chunk", [10_000, 1 << 24])
def test_packed_bytes(device, spec_file, tmp_path, monkeypatch, source, chunk):
    monkeypatch.setattr("mpkspec.checkpoint.weights.CHUNK_ELEMENTS", chunk)
    device.activate()
    lowered = lower(spec_file(fp8.VIEWS))
    fp8.assert_loads(Support(device), lowered.plan, fp8.weights_for(lowered, tmp_path, source))


@pytest.mark.parametrize(("number", "words"), fp8.UNFIT)
def test_weights_that_cannot_be_quantised(device, spec_file, number, words):
    device.activate()
    with pytest.raises(InputError, match=words):
        Support(device).load_weights(lower(spec_file(fp8.VIEWS)).plan, fp8.Spoilt(number))


def ratios_from_files(plain, folder, scales_dtype, tokens, steps):
    coded, dequantised = fp8.convert(plain, folder, scales_dtype)
    with mpkspec.load(coded, device="cuda") as model:
        assert any(pack.format.name == "fp8" for pack in model._lowered.plan.weight_offsets)
        ours = gate.run_steps(model._executor, tokens, steps)
    rounded, exact = (
        reference.load(dequantised, dtype, "cuda") for dtype in (torch.bfloat16, torch.float32)
    )
    return gate.ratios(ours, rounded, lambda: exact, tokens)


def test_an_awkward_dense_shape(tmp_path):
    """Depths of 2, 6 and 9.5 slices, padded: under one tile, and over one with a half slice."""
    sizes = {"hidden_size": 200, "head_dim": 128, "intermediate_size": 1163, "vocab_size": 2049}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2}
    reference.initialise("qwen3", sizes).save_pretrained(tmp_path / "plain")
    steps, tokens = [*gate.STEPS, "wide", "batch8", "batch32"], some_tokens(139, 2049)
    ratios = ratios_from_files(tmp_path / "plain", tmp_path, torch.bfloat16, tokens, steps)
    assert max(ratios) <= gate.GATE


def test_experts(tmp_path):
    sizes = FAMILIES["qwen3_moe"][1] | {"hidden_size": 180, "moe_intermediate_size": 139}
    reference.initialise("qwen3_moe", sizes).save_pretrained(tmp_path / "plain")
    steps, tokens = [*gate.STEPS, "batch8"], some_tokens(TOKENS, 331)
    ratios = ratios_from_files(tmp_path / "plain", tmp_path, torch.float32, tokens, steps)
    assert max(ratios) <= gate.GATE


def test_four_layers_at_full_width(spec_file):
    """Quantised at load, from bfloat16."""
    lowered = lower(spec_file("extends: qwen3-8b-fp8\nparams: {num_hidden_layers: 4}\n"))
    model = reference.initialise("qwen3", lowered.spec.values, "cuda", torch.bfloat16)
    tokens = some_tokens(203, 49152)
    with closing(open_executor(lowered, "cuda", None, 10)) as executor:
        executor.load(gate.LiveWeights(model, lowered.spec.weights))
        ours = gate.run_steps(executor, tokens, [*gate.STEPS, "wide", "batch32"])
    dequantised = {
        name: fp8.dequantise(*fp8.quantise(weight))
        for name, weight in model.state_dict().items()
        if fp8.is_quantised(name, weight)
    }

    def holding_them(model):
        model.load_state_dict(dequantised, strict=False)
        return model

    ratios = gate.ratios(ours, holding_them(model), lambda: holding_them(model.float()), tokens)
    assert max(ratios) <= gate.GATE
