"""Checkpoints that hold more, or other, than their config says."""

import json
import shutil

import numpy as np
import pytest
import torch

import mpkspec
from mpkspec import InputError
from tests import reference
from tests.test_checkpoint import TOKENS, edit_json, edit_tensors


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("tiny"), tmp_path / "model")


def logits_of(folder):
    with mpkspec.load(folder, device="cpu") as model:
        return model.logits(TOKENS)


def assert_as_in_transformers(logits, folder):
    assert reference.error(logits, reference.logits(reference.load(folder), TOKENS)) < 1e-4


def tie(folder, first_own_row):
    def share_rows(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"][:first_own_row] = embedding[:first_own_row]

    edit_tensors(folder, share_rows)
    edit_json(folder / "config.json", tie_word_embeddings=True)


@pytest.mark.parametrize("first_own_row", [0, 200, 300, 301])
def test_a_stored_head_that_differs_wins_over_the_tie(folder, caplog, monkeypatch, first_own_row):
    monkeypatch.setattr("mpkspec.checkpoint.weights.CHUNK_ELEMENTS", 700)
    tie(folder, first_own_row)
    assert_as_in_transformers(logits_of(folder), folder)
    assert ("ties `lm_head.weight`" in caplog.text) == (first_own_row < 301)


def test_verify_takes_the_stored_head_too(folder, cli, tmp_path):
    tie(folder, 200)
    assert cli("verify", folder, "--prompt-tokens", 5)[0] == 0
    ids, path = ",".join(map(str, TOKENS)), tmp_path / "logits.npy"
    assert cli("verify", folder, "--prompt-ids", ids, "--dump", "logits", "-o", path)[0] == 0
    assert_as_in_transformers(np.load(path), folder)


def test_a_gpu_holds_the_stored_head_too(folder, card):
    tie(folder, 200)
    with mpkspec.load(folder) as model:
        assert "lm_head.weight" in model._engine.backend.lowered.graph.tensors
        assert model.generate(TOKENS, 2).token_ids == [1, 1]


def test_a_tied_head_of_another_shape(folder):
    tie(folder, 301)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["lm_head.weight"][:200]}))
    with pytest.raises(InputError, match=r"`lm_head.weight` is \[200, 48\]"):
        logits_of(folder)


@pytest.mark.parametrize(
    ("name", "is_mentioned"),
    [
        ("model.layers.0.self_attn.rotary_emb.cos_cached", False),
        ("model.rotary_emb.sin_cached", False),
        ("model.rotary_emb.emb_cached", False),
        ("model.layers.1.mlp.up_proj._extra_state", False),
        ("score.weight", True),
        ("v_head.summary.bias", True),
        ("model.value_head.weight", True),
        ("mtp.layers.0.mlp.up_proj.weight", True),
    ],
)
def test_leftovers_are_skipped(folder, caplog, name, is_mentioned):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(3)}))
    assert_as_in_transformers(logits_of(folder), folder)
    assert (f"skipping `{name}`" in caplog.text) == is_mentioned


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.input_layernorm.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.9.mlp.up_proj.weight",
        "model.embed_positions.weight",
        "layers.0.input_layernorm.bias",
        "lm_head.bias",
        "base_model.model.lm_head.lora_A.weight",
    ],
)
def test_an_unused_tensor_that_could_matter_is_an_error(folder, name):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(3)}))
    with pytest.raises(InputError, match=f"no step uses `.*{name}`"):
        logits_of(folder)


@pytest.mark.parametrize("name", ["qwen2-window", "gemma2", "gpt_neox", "mixtral", "gpt_oss"])
def test_tensors_saved_without_the_base_model_s_prefix(family_checkpoint, tmp_path, name):
    def strip(tensors):
        for key in list(tensors):
            tensors[key.removeprefix("model.").removeprefix("gpt_neox.")] = tensors.pop(key)

    expected = logits_of(folder := shutil.copytree(family_checkpoint(name), tmp_path / "model"))
    edit_tensors(folder, strip)
    assert np.array_equal(logits_of(folder), expected)


def test_a_head_saved_inside_the_base_model(folder):
    edit_tensors(folder, lambda t: t.update({"model.lm_head.weight": t.pop("lm_head.weight")}))
    assert_as_in_transformers(logits_of(folder), folder)


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
)
def test_an_adapter_is_pointed_out_once(folder, cli, name):
    (folder / name).write_text("{}")
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    for command in (("run", folder, "--prompt-ids", 1, "--device", "cpu"), ("import", folder)):
        status, _, errors = cli(*command)
        assert status == 0 and errors.count("adapter, which is not applied") == 1


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "MXFP8"}}, '"modelopt" in'),
        ("quantize_config.json", {"bits": 3, "group_size": 128}, '"gptq" in'),
        ("quant_config.json", {"w_bit": 3}, '"awq" in'),
    ],
)
def test_a_quantiser_s_own_file_names_the_format(folder, cli, name, settings, words):
    (folder / name).write_text(json.dumps(settings))
    for command in (
        ("import", folder),
        ("check", folder / "config.json"),
        ("run", folder / "model.yaml", "--weights", folder, "--device", "cpu"),
    ):
        status, _, errors = cli(*command)
        assert status == 2 and words in errors and name in errors


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model-Q4_K_M.gguf", "GGUF"),
        ("pytorch_model.bin", "pickle"),
        ("model.ONNX", "ONNX format"),
        ("adapter_model.safetensors", "LoRA"),
    ],
)
def test_weights_in_another_format_are_named(cli, tiny_spec, tmp_path, name, words):
    (other := tmp_path / "other").mkdir()
    (other / name).write_bytes(b"\xff\0")
    for given in (other, other / name):
        weighted = "run", tiny_spec, "--device", "cpu", "--prompt-ids", 1, "--weights"
        for command in (("check",), ("import",), weighted):
            status, _, errors = cli(*command, given)
            assert status == 2 and words in errors and name in errors


@pytest.mark.parametrize("name", ["m.gguf", "Q4_K_M/m-00001-of-00002.gguf"])
def test_gguf_weights_are_blamed_and_not_their_lack_of_a_tokenizer(cli, tiny_spec, tmp_path, name):
    (path := tmp_path / "other" / name).parent.mkdir(parents=True)
    path.touch()
    status, _, errors = cli("run", tiny_spec, "--weights", tmp_path / "other", "--device", "cpu")
    assert status == 2 and f"{name} is in the GGUF format" in errors
