"""A format is one module and one header: tests/toy_format.py and .cuh add one from outside."""

import ctypes
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mpkspec
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.emit.kernel import build_kernels
from mpkspec.emit.prelude import layout_constants
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.formats import FORMATS
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower
from tests import fp8, reference
from tests.host_device import HostSupport, build_for_host
from tests.test_fp8 import TOKENS, error_against, import_spec, save
from tests.toy_format import TOY

ON = "quantize: {format: toy}\n"
VIEWS, SHARDS = (spec.replace("fp8", "toy") for spec in (fp8.VIEWS, fp8.SHARDS))
# Reads a matrix back as the matmuls do: a strip at a time, into the registers of mma's A operand.
READ_BACK = """
#include "toy_format.cuh"
extern "C" void read_back(bf16* matrix, const uint4* pack, u32 blocks, u32 strips) {
  for (u32 row = 0; row < blocks * BLOCK_ROWS; row++)
    for (u32 k = 0; k < strips * STRIP_K; k++) {
      const u32 index = fragment_index(row % BLOCK_ROWS, k % 16);
      ToyInt8 strip;
      strip.load(pack, row / BLOCK_ROWS * strips + k / STRIP_K, index / 8);
      struct Halves { bf16 at[8]; };
      *matrix++ = __builtin_bit_cast(Halves, strip.fragment(k % STRIP_K / 16)).at[index % 8];
    }
}
"""


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(FORMATS, TOY.name, TOY)


def rounded(weight):
    """A matrix [N, K], by torch's own fake quantisation."""
    groups = []
    for group in weight.split(64, dim=1):
        scales = 2 ** (torch.log2(group.abs().amax(1).double() / 127).floor() + 1)
        zeros = torch.zeros(len(group), dtype=torch.int32)
        groups.append(
            torch.fake_quantize_per_channel_affine(group, scales.float(), zeros, 0, -127, 127)
        )
    return torch.cat(groups, dim=1)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mixtral"])
def test_logits_match_a_reference_with_the_rounded_weights(cli, tmp_path, monkeypatch, family):
    monkeypatch.setattr("mpkspec.checkpoint.weights.CHUNK_ELEMENTS", 10_000)
    plain = save(family, tmp_path)
    tensors = load_file(plain / "model.safetensors")
    for name, weight in tensors.items():
        if fp8.is_quantised(name, weight):
            k_axis = 0 if family == "gpt2" else 1
            tensors[name] = rounded(weight.movedim(k_axis, 1)).movedim(1, k_axis).contiguous()
    shutil.copytree(plain, holding := tmp_path / "rounded")
    save_file(tensors, holding / "model.safetensors", {"format": "pt"})
    assert error_against(holding, import_spec(cli, plain, ON)) < 1e-4
    assert error_against(holding, plain) > 2e-3


def test_an_fp8_checkpoint_is_quantised_anew(cli, tmp_path):
    coded, dequantised = fp8.convert(plain := save("qwen3", tmp_path), tmp_path, torch.bfloat16)
    spec, logits = import_spec(cli, plain, ON), []
    for weights in (coded, dequantised):
        with mpkspec.load(spec, weights, "cpu") as model:
            logits.append(model.logits(TOKENS))
    assert reference.error(*logits) == 0


def test_the_floor_counts_its_bytes(spec_file):
    plain, toy = (
        lower(spec_file(f"extends: qwen3-8b\n{more}"), ["num_hidden_layers=1"]) for more in ("", ON)
    )
    elements = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    saved = elements - 2 * elements // 64
    assert floor_bytes(plain.used, 7) - floor_bytes(toy.used, 7) == saved
    assert plain.plan.weight_bytes - toy.plan.weight_bytes == saved


def test_check_and_the_json_schema_name_it(cli, spec_file):
    assert "Quantised to TOY: 8 matrices" in cli("check", spec_file(VIEWS))[1]
    section = json.loads(cli("schema")[1])["$defs"]["Quantize"]
    assert section["properties"]["format"]["enum"][-1] == "toy"


def test_groups_follow_k_in_only_one_use_of_a_matrix(spec_file):
    steps = (
        "  - x: {op: embed, in: tokens, weight: table, rows: 9, size: 70}\n"
        "  - x: {op: linear, in: x, weight: both, size: 130}\n"
        "  - x: {op: linear, in: x, weight: both, size: 70, transposed: true}\n"
        "  - logits: {op: linear, in: x, weight: head, size: 9}\n"
    )
    packs = lower(spec_file(f"{ON}model:\n{steps}")).plan.weight_offsets
    held = {p.tensors[0].shape: (p.format.name, p.why_dequantised) for p in packs}
    assert held[70, 130] == ("toy", None)
    assert held[130, 70] == ("bf16", "it is used both as it is stored and transposed")


def test_its_kernels_compile(spec_file):
    lowered = lower(spec_file(VIEWS))
    buckets = {bucket.name: bucket for bucket in lowered.buckets(H100.sms)}
    one_row, many = build_kernels([lowered.program(buckets[n]) for n in ("decode", "rows32")], H100)
    assert "matvec<Shape, ToyInt8>" in one_row.source.listing.text
    assert "gemm<ToyInt8>" in many.source.listing.text
    assert all(kernel.cubin.image.startswith(b"\x7fELF") for kernel in (one_row, many))


@pytest.mark.parametrize(
    ("spec", "ranks", "expected"),
    [
        (VIEWS, 1, {"fused", "woven", "cut", "shallow", "experts.0", "experts.1", "experts.2"}),
        (SHARDS, 2, {"fused", "down", "woven", "back", "narrow"}),
    ],
    ids=["views", "shards"],
)
def test_the_header_reads_what_the_module_packs(
    spec_file, tmp_path, monkeypatch, spec, ranks, expected
):
    monkeypatch.setattr("mpkspec.checkpoint.weights.CHUNK_ELEMENTS", 3_000)
    support, rank = HostSupport(tmp_path / "support"), ranks - 1
    header = build_for_host("\n".join([*layout_constants(), READ_BACK]), tmp_path / "header")
    plan, weights, seen = lower(spec_file(spec), ranks=ranks).plan, RandomWeights(5), set()
    base = support.load_weights(plan, weights, rank)
    for pack in (pack for pack in plan.weight_offsets if pack.format == TOY):
        for copy, panes in enumerate(zip(*(t.copies for t in pack.tensors), strict=True)):
            address = base + plan.weight_offsets[pack] + copy * pack.copy_bytes
            found = np.empty((pack.blocks, 16, pack.padded_k), ml_dtypes.bfloat16)
            pointers = map(ctypes.c_void_p, (found.ctypes.data, address))
            header.read_back(*pointers, pack.blocks, pack.padded_k // 64)
            numbers = [weights.read(pane.of_rank(rank), 0, pane.shape[0]) for pane in panes]
            assert np.array_equal(found, fp8.in_blocks(numbers, pack.blocks, pack.padded_k))
            seen.add(panes[0].stored[0].name.removesuffix(".weight"))
    assert seen == expected
