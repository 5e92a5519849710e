"""FP8 as compressed-tensors, ModelOpt and transformers spell it, and the `--quantize` option."""

import json
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

import mpkspec
from mpkspec import InputError
from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.checkpoint.matching.layouts import decoded
from mpkspec.checkpoint.open import open_checkpoint
from mpkspec.checkpoint.tensor_files import entries_of
from mpkspec.lower.pipeline import lower
from mpkspec.trace.file import load_trace
from tests import fp8, reference

TOKENS = [5, 30, 17, 9, 2]
SIZES = {"vocab_size": 31, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SPARED = "model.layers.0.self_attn.o_proj"


def initialise():
    """With blocks of very different sizes, so that a scale in the wrong place shows."""
    model = reference.initialise("llama", SIZES)
    for name, weight in model.named_parameters():
        if fp8.is_quantised(name, weight):
            weight.data[:128, 128:] /= 8
    return model


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    initialise().save_pretrained(folder := tmp_path_factory.mktemp("plain"))
    return folder


def with_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def assert_holds(folder, model):
    """That the logits are the model's, and that every stored code is used as it is."""
    with mpkspec.load(folder, device="cpu") as ours:
        assert reference.error(ours.logits(TOKENS), reference.logits(model, TOKENS)) < 1e-4
    lowered, stored = lower(resolve_spec(folder)), load_file(folder / "model.safetensors")
    weights = open_checkpoint(None, lowered.spec, lowered.graph).weights
    coded = [tensor for tensor in lowered.graph.tensors.values() if tensor.is_quantised]
    assert len(coded) == 6
    for tensor in coded:
        own, codes = weights.stored_codes(tensor, 0, tensor.shape[0]), stored[tensor.name]
        assert np.array_equal(own.codes, codes.view(torch.uint8))
        assert own.scales.shape == tuple(
            -(-n // by) for n, by in zip(tensor.shape, tensor.group, strict=True)
        )
        assert own.scales.flags.c_contiguous


def compress(model, folder, preset):
    """By compressed-tensors itself. Leaves in `model` the numbers that it says the codes mean."""
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    ignore = ["lm_head", "re:.*o_proj$"]
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore)
    quantization.apply_quantization_config(packed := initialise(), config)
    for name, module in packed.named_modules():
        if (scale := getattr(module, "weight_scale", None)) is not None:
            down, across = (*scale.shape, 1)[:2]
            blocks = module.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
            own, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            scale.data = own.reshape(scale.shape)
            model.get_submodule(name).weight.data = quantization.fake_quantize(
                module.weight.data, scale.data, zero.reshape(scale.shape), scheme.weights
            )
    (compressor := ModelCompressor.from_pretrained_model(packed)).compress_model(packed)
    packed.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK"])
def test_compressed_tensors(tmp_path, caplog, preset):
    compress(model := initialise(), tmp_path, preset)
    assert_holds(tmp_path, model)
    assert "also asks for quantised activations;" in caplog.text
    assert "the spec quantises" not in caplog.text


def test_a_scale_for_each_row(tmp_path):
    compress(model := initialise(), tmp_path, "FP8_DYNAMIC")
    assert_holds(tmp_path, model)
    for settings in (
        {"quant_method": "fbgemm_fp8"},
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ):
        with_settings(tmp_path, settings | {"ignore": [SPARED]})
        assert_holds(tmp_path, model)
    with_settings(tmp_path, fp8.QWEN_CONFIG)
    with pytest.raises(InputError, match="is a scale for each row, but the config has"):
        mpkspec.load(tmp_path, device="cpu")


def _exponents(scales):
    return scales.to(torch.float8_e8m0fnu)


_BLOCKS = fp8.QWEN_CONFIG | {"scale_fmt": "ue8m0"}
_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
_MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
# The settings, the scales' name, whether each block has one, how they are saved, and other scales.
SPELLINGS = {
    "ue8m0": (_BLOCKS, "weight_scale_inv", True, _exponents, None),
    "bytes": (_BLOCKS, "weight_scale_inv", True, lambda x: _exponents(x).view(torch.uint8), None),
    "static": (_STATIC, "weight_scale_inv", False, torch.squeeze, "activation_scale"),
    "modelopt-file": (_MODELOPT, "weight_scale", False, torch.squeeze, "k_scale"),
    "modelopt-blocks": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 128},
        "weight_scale",
        True,
        lambda x: x[:, None, :, None],
        None,
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(plain, tmp_path, caplog, monkeypatch, spelling):
    monkeypatch.setattr("mpkspec.checkpoint.weights.CHUNK_ELEMENTS", 10_000)
    settings, suffix, in_blocks, saved, other = SPELLINGS[spelling]
    tensors = dict((model := initialise()).state_dict())
    for name, weight in model.named_parameters():
        if fp8.is_quantised(name, weight) and SPARED not in name:
            scales = 2 ** fp8.quantise(weight.data)[1].float().log2().ceil()
            scales = scales if in_blocks else scales.amax((0, 1), keepdim=True) * 1.1
            spread = scales.expand(weight.shape[0] // 128, weight.shape[1] // 128)
            divisors = fp8.dequantise(torch.ones_like(weight), spread)
            tensors[name] = (weight.data / divisors).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", suffix)] = saved(scales).contiguous()
            if other:
                tensors[name.replace("weight", other)] = torch.tensor(2.0)
            weight.data = fp8.dequantise(tensors[name], spread)
    shutil.copy(plain / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    if "quant_method" in settings:
        with_settings(tmp_path, settings | {"ignore": [SPARED]})
    else:
        beside = {"quantization": settings | {"exclude_modules": ["lm_head", f"{SPARED}*"]}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    assert_holds(tmp_path, model)
    assert ("quantised activations" in caplog.text) == (spelling != "modelopt-blocks")
    assert ("and KV cache" in caplog.text) == (spelling == "modelopt-file")


def test_partial_blocks_and_stacks(tmp_path):
    ones = torch.ones(2, 576, 8).to(torch.float8_e4m3fn)
    tensors = {"a": ones[0].clone(), "a_scale": torch.arange(1.0, 6)[:, None]}
    save_file(tensors | {"b": ones, "b_scale": torch.tensor([3.0, 7])}, path := tmp_path / "file")
    entries = decoded({entry.source: entry for entry in entries_of(path)})
    assert [entries["a"].rows(row, row + 1)[0, 0] for row in (120, 575)] == [1, 5]
    assert [entries["b"].item(expert).rows(575, 576)[0, 7] for expert in (0, 1)] == [3, 7]


def _group(targets=("Linear",), **weights):
    group = {"targets": targets, "weights": {"num_bits": 8, "type": "float"} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(({"quant_method": name}, name) for name in ("bitsandbytes", "hqq", "aqlm")),
        (_group(num_bits=3, type="int"), '3-bit "int" weights'),
        (_group(num_bits=4), 'strategy "tensor"'),
        (_group(strategy="group", group_size=32), 'strategy "group"'),
        (_group(strategy="block", block_structure=[64, 64]), "blocks of 64 x 64"),
        (_group(symmetric=False), "zero points"),
        (_group(targets=["re:.*mlp.*"]), "targets other than"),
        (_group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (_group() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (_group() | {"config_groups": {"FP8": ["Linear"]}}, "does not describe"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32}, "32 x 32"),
    ],
)
def test_other_formats_are_refused_by_the_config_alone(plain, tmp_path, settings, words):
    shutil.copy(plain / "config.json", tmp_path)
    with_settings(tmp_path, settings)
    with pytest.raises(InputError, match=f"is quantised.*{words}"):
        mpkspec.load(tmp_path, device="cpu")


def test_a_spec_refuses_such_weights_too(tiny_spec, tmp_path):
    (folder := tmp_path / "hqq").mkdir()
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')
    with pytest.raises(InputError, match=r"is quantised.*hqq"):
        mpkspec.load(tiny_spec, folder, device="cpu")


# ---- --quantize


def test_the_option_takes_the_section_s_place(cli, tiny_spec, spec_file):
    def facts(section, *options):
        spec = spec_file(f"extends: {tiny_spec}\n{section}", "own.yaml")
        status, text, errors = cli("check", spec, "--json", *options)
        assert status == 0, errors
        return text

    expected = facts("quantize: {format: fp8}")
    assert expected != facts("")
    for section in ("", "quantize: {format: fp8, except: [mlp]}"):
        assert facts(section, "--quantize", "fp8") == expected


def test_the_option_lasts(cli, tiny_spec, tmp_path):
    """In a trace, whose spec a what-if lowers again, and in the spec that `tune` writes."""
    trace = tmp_path / "fp8.mpktrace"
    assert cli("simulate", tiny_spec, "--quantize=fp8", "-o", trace)[0] == 0
    assert lower(tiny_spec, load_trace(trace).manifest.overrides).spec.quantize
    status, _, errors = cli("report", trace, "--quantize=fp8")
    assert status == 2 and "`--quantize` changes a spec" in errors
    tuned, small = tmp_path / "tuned.yaml", ("--sms=2", "--prompt-tokens=2", "--new-tokens=2")
    status, _, errors = cli(
        "tune", tiny_spec, "--quantize=fp8", "--device=cpu", *small, "-o", tuned
    )
    assert status == 0 and lower(tuned).spec.quantize, errors


@pytest.mark.parametrize("name", ["int3", "int4+", "+head", ""])
def test_other_names_are_not_supported(cli, tiny_spec, name):
    status, _, errors = cli("run", tiny_spec, "--quantize", name)
    assert status == 2 and f'"{name}" is not supported; use one of fp8' in errors
