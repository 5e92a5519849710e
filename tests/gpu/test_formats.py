"""Formats on a GPU, beyond the accuracy gate: checkpoints on disk, and every bit of `lossless`."""

from functools import partial

import numpy as np
import torch

from tests import packs, quantisers, reference
from tests.gpu import gate, workloads
from tests.gpu.models import on
from tests.gpu.references import TransformersReference

_STORED = {
    "int4": (quantisers.AWQ, quantisers.as_awq),
    "nvfp4": (quantisers.MODELOPT, quantisers.as_modelopt),
    "fp8-row": (quantisers.MODELOPT_FP8_ROWS, quantisers.as_fp8_rows),
}


def _in_modules(loaded, weights, tensors):
    """Those matrices whose sizes the quantiser can pack. The others are quantised at load."""
    settings, spell = _STORED[loaded.lowered.spec.quantize.plain()["format"]]
    for name, tensor in loaded.lowered.graph.tensors.items():
        if tensor.is_quantised and tensor.shape[0] % 8 == tensor.shape[1] % 2 == 0:
            del tensors[name]
            own = spell(weights.coded(tensor, 0, tensor.shape[0]))
            tensors |= {name.removesuffix("weight") + end: own[end] for end in own}
    return settings


def _in_stacks(loaded, weights, tensors):
    for layer in range(loaded.case.params["num_hidden_layers"]):
        prefix, count = f"model.layers.{layer}.mlp.experts", loaded.case.params["num_local_experts"]
        experts = [
            loaded.lowered.graph.tensors[f"{prefix}.{e}.down_proj.weight"] for e in range(count)
        ]
        own = quantisers.as_gpt_oss([weights.coded(t, 0, t.shape[0]).transposed() for t in experts])
        tensors |= {f"{prefix}.down_proj_{end}": own[end] for end in own}
        for tensor in experts:
            del tensors[tensor.name]
    return {"quant_method": "mxfp4"}


def _plain_tensors(loaded):
    held = loaded.reference.weights().tensors
    return {name: held[name].clone() for name in loaded.lowered.graph.tensors if name in held}


def _assert_passes_the_gate(loaded, checkpoint, against):
    with loaded.load_afresh(checkpoint) as model:
        for bucket in (model._engine.backend.buckets[name] for name in ("decode", "rows128")):
            workload = workloads.teacher_forced(loaded.tokens(139), bucket)
            assert gate.ratio(model._engine, against, workload) <= gate.GATE


@on("int4", "nvfp4", "mxfp4-two-ranks", "fp8-row")
def test_a_checkpoint_that_is_stored_so(loaded, tmp_path):
    """It has the codes that the reference was made from."""
    weights, tensors = loaded.reference.weights(), _plain_tensors(loaded)
    plain = set(tensors)
    settings = (_in_stacks if loaded.case.ranks else _in_modules)(loaded, weights, tensors)
    assert tensors.keys() - plain
    quantisers.save(tmp_path, tensors, {"quantization_config": settings})
    _assert_passes_the_gate(loaded, tmp_path, loaded.reference)


@on("lossless")
def test_a_bfloat16_checkpoint_that_is_packed_at_load(loaded, tmp_path):
    quantisers.save(tmp_path, _plain_tensors(loaded), {})
    _assert_passes_the_gate(loaded, tmp_path, loaded.reference)


@on("fp8-cache")
def test_a_checkpoint_with_scales_for_its_cache(loaded, tmp_path):
    """The values' scale is so small that many saturate, so ignoring it would fail the gate."""
    tensors, scales = _plain_tensors(loaded), {"k_scale": 0.3, "v_scale": 0.001}
    for layer in range(loaded.case.params["num_hidden_layers"]):
        for name, scale in scales.items():
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    quantisers.save(tmp_path, tensors, {})
    caching = partial(reference.fp8_cache, lambda module: scales.values())
    against = TransformersReference(*loaded.reference.models, caching=caching)
    _assert_passes_the_gate(loaded, tmp_path, against)


def _read_back(loaded, weights):
    """Token k's embedding is 1 in column k, so its logits are that column of the head.

    Gives them, and what they should be, for each path that a number of rows takes.
    """
    table, head = weights.tensors["table.weight"], loaded.lowered.graph.tensors["head.weight"]
    table[:] = np.eye(*table.shape)
    loaded.backend.load(weights)
    expected = weights.read(head, 0, head.shape[0]).T.astype(np.float32)
    whole = [(bucket, len(expected)) for bucket in loaded.case.buckets]
    for bucket, rows in (
        *whole,
        ("rows32", 5),
        ("rows32", 13),
        *(("rows128", n) for n in (9, 30, 40, 64)),
    ):
        tokens = list(range(len(expected) - rows, len(expected)))
        yield loaded.model.logits(tokens, kind=bucket), expected[tokens]


@on("lossless-head")
def test_lossless_gives_back_every_number(loaded):
    weights = packs.awkward(loaded.lowered.graph)
    head = weights.tensors["head.weight"]
    head[: len(packs.EVERY_FINITE) // head.shape[1] + 1].flat = packs.EVERY_FINITE
    for found, expected in _read_back(loaded, weights):
        assert np.array_equal(found, expected)


@on("nvfp4-head", "fp8-row-head", "int4-g64-head")
def test_each_weight_is_within_one_rounding_to_bfloat16(loaded):
    for found, expected in _read_back(loaded, packs.uneven(loaded.lowered.graph)):
        np.testing.assert_allclose(found, expected, rtol=2**-8, atol=0)
