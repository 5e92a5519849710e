"""FP8 as torch and plain NumPy do it: quantising, checkpoints in Qwen's format, and packing."""

import json
import shutil

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.stored_weights import StoredWeights
from mpkspec.checkpoint.weights import Weights
from mpkspec.ir.formats import FP8

QWEN_CONFIG = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
# The type of the stored numbers, and that of their scales.
SOURCES = {
    "random": None,
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "float32": (torch.float32, None),
    "fp8": (torch.bfloat16, torch.bfloat16),
    "fp8-float32-scales": (torch.bfloat16, torch.float32),
}
UNFIT = [(np.nan, "a NaN or an infinity"), (-np.inf, "a NaN or an infinity"), (2e5, "under 256")]
_SPARED = ("embed", "lm_head", "wte", "wpe", ".gate.", "router", "bias")

# Partial blocks on both sides, a pair of panes, and views: split, interleaved and transposed. The
# second part of `cut` starts within a run of eight rows, and `paired` is packed with `spared`.
VIEWS = """\
quantize: {format: fp8, except: [spared]}
model:
  - x: {op: embed, in: tokens, weight: table, rows: 50, size: 200}
  - both: {op: linear, in: x, weight: fused, size: 272}
  - gate, up: {op: split, in: both, sizes: [136, 136]}
  - both: {op: linear, in: silu(gate) * up, weight: woven, size: 262, transposed: true}
  - gate, up: {op: split, in: both, sizes: [1, 1]}
  - both: {op: linear, in: silu(gate) * up, weight: cut, size: 300}
  - low, high: {op: split, in: both, sizes: [100, 200]}
  - gate: {op: linear, in: low, weight: paired, size: 61}
  - up: {op: linear, in: low, weight: spared, size: 61}
  - h: {op: linear, in: silu(gate) * up, weight: shallow, size: 200}
  - scores: {op: linear, in: h + high, weight: router, size: 3}
  - chosen: {op: route, in: scores, top: 2}
  - x:
      op: experts
      route: chosen
      steps:
        - y: {op: linear, in: h, weight: experts.$expert, size: 133}
  - logits: {op: linear, in: x, weight: head, size: 50}
"""
SHARDS = """\
quantize: {format: fp8}
model:
  - x: {op: embed, in: tokens, weight: table, rows: 51, size: 200}
  - both: {op: linear, in: x, weight: fused, size: 512}
  - gate, up: {op: split, in: both, sizes: [256, 256]}
  - x: {op: linear, in: silu(gate) * up, weight: down, size: 200}
  - both: {op: linear, in: x, weight: woven, size: 512, transposed: true}
  - gate, up: {op: split, in: both, sizes: [1, 1]}
  - x: {op: linear, in: silu(gate) * up, weight: back, size: 136, transposed: true}
  - x: {op: linear, in: x, weight: narrow, size: 144}
  - x: {op: linear, in: relu(x), weight: unaligned, size: 40}
  - logits: {op: linear, in: x, weight: head, size: 51}
"""


def _spread(scales, shape):
    wide = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return wide[..., : shape[-2], : shape[-1]]


def quantise(weight, scales_dtype=None):
    """Codes and scales. With no `scales_dtype` the scales round up to bfloat16, as at load."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float().abs(), (0, -columns % 128, 0, -rows % 128))
    largest = padded.unflatten(-1, (-1, 128)).amax(-1).unflatten(-2, (-1, 128)).amax(-2)
    exact = (largest.double() / 448).float().clamp(min=2.0**-126)
    scales = exact.to(scales_dtype or torch.bfloat16)
    if scales_dtype is None:
        scales = (scales.view(torch.int16) + (scales < exact)).view(torch.bfloat16)
    numbers = (weight.float() / _spread(scales, weight.shape)).clamp(-448, 448)
    return numbers.to(torch.float8_e4m3fn), scales


def dequantise(codes, scales):
    return codes.float() * _spread(scales, codes.shape)


def is_quantised(name, weight):
    """Of a transformers model, by its names."""
    return weight.ndim > 1 and not any(word in name for word in _SPARED)


def save_shards(tensors, folder):
    """Two, so that codes and their scales lie in different files."""
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        own = {name: tensors[name].contiguous() for name in files if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def convert(source, folder, scales_dtype, spared=()):
    """Gives two checkpoints: in FP8, and of the numbers that it stands for."""
    coded, numbers = {}, load_file(source / "model.safetensors")
    for name, weight in numbers.items():
        coded[name] = weight
        if is_quantised(name, weight) and not any(module in name for module in spared):
            coded[name], coded[f"{name}_scale_inv"] = pair = quantise(weight, scales_dtype)
            numbers[name] = dequantise(*pair)
    for name, tensors in (("fp8", coded), ("dequantised", numbers)):
        (folder / name).mkdir()
        shutil.copy(source / "config.json", folder / name)
        save_shards(tensors, folder / name)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = QWEN_CONFIG | {"modules_to_not_convert": list(spared)}
    (folder / "fp8" / "config.json").write_text(json.dumps(config))
    return folder / "fp8", folder / "dequantised"


def weights_for(lowered, folder, source):
    """Weights whose blocks differ widely in size, of which some are zero, tiny or ties."""
    if source == "random":
        return RandomWeights(3)
    graph, (dtype, scales_dtype) = lowered.graph, SOURCES[source]
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, tensor in graph.tensors.items():
        blocks = [-(-side // 128) for side in tensor.shape]
        sizes = 2.0 ** torch.randint(-9, 3, blocks, generator=generator)
        sizes[-1, -1] = 0 if sizes.numel() > 2 else 1e-39
        weight = torch.randn(tensor.shape, generator=generator) * _spread(sizes, tensor.shape)
        weight[::3] /= 4096
        if name == "fused.weight":
            ties = torch.arange(-1024, 1024).reshape(16, 128)
            weight[:16, :128], weight[16:32, :128], weight[32, 0] = ties / 1024, ties / 4, 448
        tensors[name] = weight.to(dtype)
        if scales_dtype and tensor.is_quantised:
            tensors[name], tensors[f"{name}_scale_inv"] = quantise(weight, scales_dtype)
    save_shards(tensors, folder)
    return StoredWeights(sorted(folder.glob("*.safetensors")), graph, lowered.spec.weights)


class Spoilt(Weights):
    """Ones, but for the last number in `shallow`."""

    def __init__(self, number):
        self.number = number

    def rows(self, tensor, first, last):
        matrix = np.ones(tensor.shape, ml_dtypes.bfloat16)
        matrix[-1, -1] = self.number if tensor.name == "shallow.weight" else 1
        return matrix[first:last]


def _codes_and_scales(pane, weights):
    """Each [rows, depth], with a scale for every code."""
    (stored,) = pane.stored
    coded = weights.coded(stored, 0, stored.shape[0])
    scales = coded.scales.repeat(128, 0).repeat(128, 1)[: stored.shape[0], : stored.shape[1]]
    if pane is stored:
        return coded.codes, scales
    depth = slice(pane.first_column, pane.first_column + pane.shape[1])
    return [(x.T if pane.transposed else x)[pane.rows, depth] for x in (coded.codes, scales)]


def in_blocks(panes, blocks, depth):
    """[blocks, 16, depth], padded with zeros."""
    rows = blocks * 16 // len(panes)
    padded = (np.pad(x, [(0, rows - len(x)), (0, depth - x.shape[1])]) for x in panes)
    return np.concatenate([x.reshape(blocks, -1, depth) for x in padded], axis=1)


def _fp8_bytes(pack, panes, weights):
    slices = -(-panes[0].shape[1] // 128)
    sides = zip(*(_codes_and_scales(pane, weights) for pane in panes), strict=True)
    codes, scales = (in_blocks(side, pack.blocks, slices * 128) for side in sides)
    # block; rows 8-15?, row; slice, half, pair, fragment, k 8-15?, lane of the row, odd k?
    codes = codes.reshape(pack.blocks, 2, 8, slices, 2, 2, 2, 2, 4, 2)[:, ::-1]
    halves = codes.transpose(0, 3, 4, 5, 2, 8, 6, 7, 9, 1).reshape(pack.blocks, slices, 2, 1024)
    rounded = scales[:, ::8, ::128].astype(ml_dtypes.bfloat16).astype(np.float64)
    words = np.zeros((pack.blocks, slices, 8), ml_dtypes.bfloat16)
    words[..., :4] = (rounded * 2.0**120).transpose(0, 2, 1).repeat(2, axis=2)
    return np.concatenate([halves[:, :, 0], words.view(np.uint8), halves[:, :, 1]], axis=2)


def _bf16_bytes(pack, panes, weights):
    numbers = [weights.read(pane, 0, pane.shape[0]).astype(np.float32) for pane in panes]
    blocks = in_blocks(numbers, pack.blocks, pack.padded_k).astype(ml_dtypes.bfloat16)
    # block; rows 8-15?, row; fragment, k 8-15?, lane of the row, odd k?
    fragments = blocks.reshape(pack.blocks, 2, 8, -1, 2, 4, 2).transpose(0, 3, 2, 5, 4, 1, 6)
    return fragments.reshape(-1).view(np.uint8)


def assert_loads(support, plan, weights, rank=0):
    """That the device holds the right bytes, for a spec without vectors."""
    address = support.load_weights(plan, weights, rank)
    found = support.device.read(address, np.empty(plan.weight_bytes, np.uint8))
    support.device.free(address)
    assert [len(pack.tensors) for pack in plan.weight_offsets if pack.format == FP8].count(2) == 2
    for pack, offset in plan.weight_offsets.items():
        copies = zip(*([c.of_rank(rank) for c in t.copies] for t in pack.tensors), strict=True)
        held = found[offset : offset + pack.bytes].reshape(-1, pack.copy_bytes)
        packed = _fp8_bytes if pack.format == FP8 else _bf16_bytes
        for own, panes in zip(held, copies, strict=True):
            expected = packed(pack, panes, weights).ravel()
            assert np.array_equal(own[: expected.size], expected), panes[0].name
            assert not own[expected.size :].any()
