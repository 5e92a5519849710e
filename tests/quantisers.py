"""Spells a matrix's codes as each quantiser's checkpoints do, by the ends of the tensors' names."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MODELOPT_FP8_ROWS = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}


def _words(nibbles, order=range(8)):
    """Along the last axis. A word's lowest nibble is the first of `order`."""
    eights = nibbles.astype(np.uint32).reshape(*nibbles.shape[:-1], -1, 8)
    return sum(eights[..., own] << 4 * place for place, own in enumerate(order))


def _bytes(nibbles):
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _tensors(**arrays):
    signed = {n: x.view(np.int32) if x.dtype == np.uint32 else x for n, x in arrays.items()}
    return {name: torch.tensor(x.copy()) for name, x in signed.items()}


def as_awq(coded):
    order, (scales, zeros) = (0, 2, 4, 6, 1, 3, 5, 7), coded.scales.T
    return _tensors(
        qweight=_words(coded.codes.T, order), qzeros=_words(zeros, order), scales=scales
    )


def as_gptq(coded, group=128, less=0x11111111):
    """With the bias of zeros that AutoGPTQ gives every matrix."""
    (scales, zeros), (n, k) = coded.scales.T, coded.codes.shape
    return _tensors(
        qweight=_words(coded.codes).T,
        qzeros=_words(zeros) - np.uint32(less),
        scales=scales,
        g_idx=np.arange(k, dtype=np.int32) // group,
        bias=np.zeros(n, np.float16),
    )


def as_modelopt(coded):
    own = _tensors(weight=_bytes(coded.codes), weight_scale_2=coded.scales[0, 0, 1])
    scales = torch.tensor(coded.scales[..., 0]).to(torch.float8_e4m3fn)
    return own | {"weight_scale": scales, "input_scale": torch.tensor(2.0)}


def as_fp8_rows(coded):
    codes = torch.tensor(coded.codes).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": torch.tensor(coded.scales)}


def as_gpt_oss(experts):
    """Each expert's codes are [out, in]."""
    codes, scales = np.stack([e.codes for e in experts]), np.stack([e.scales for e in experts])
    exponents = (np.log2(scales) + 127).astype(np.uint8)
    return _tensors(blocks=_bytes(codes).reshape(*scales.shape, 16), scales=exponents)


def save(folder, tensors, config):
    save_file({n: x.contiguous().cpu() for n, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
