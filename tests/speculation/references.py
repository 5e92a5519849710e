"""Drafters that transformers computes, saved beside a tiny target as their makers save them."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from mpkspec.checkpoint.as_spec import resolve_spec
from tests import reference
from tests.families import FAMILIES
from tests.shapes import AWKWARD

MASK, TAPS, RANK = 7, [0, 2], 12


@dataclass(frozen=True)
class Pair:
    target: Path
    draft: Path | str
    # Takes the tokens up to the last, the drafts and a dtype. Gives the logits of each draft.
    logits: Callable

    def write_spec(self):
        """The target's, which names the drafter."""
        text = f"{resolve_spec(self.target).text}draft: {{model: {self.draft}}}\n"
        (path := self.target / "drafted.yaml").write_text(text)
        return path


def _randomised(module):
    with torch.no_grad():
        for name, weight in [*module.named_parameters(), *module.named_buffers()]:
            if not name.endswith("inv_freq"):
                reference._randomise(name, weight, None)
    return module.eval()


def _in(dtype, *modules):
    """Rope's frequencies stay in float32, as they do in a model that is loaded in bfloat16."""
    copies = [copy.deepcopy(module) for module in modules]
    for weight in (weight for own in copies for weight in own.parameters()):
        weight.data = weight.data.to(dtype)
    return copies


def _renamed(module, renames):
    def rename(name):
        old = next((old for old in renames if name.startswith(old)), "")
        return renames.get(old, "") + name[len(old) :]

    return {rename(name): weight.contiguous() for name, weight in module.state_dict().items()}


def block_pair(folder, params, block, is_dspark):
    """Both drafters have the body of MuseGlimmerAssistantModel."""
    target = reference.initialise("qwen3", params)
    target.save_pretrained(folder / "target")
    sizes = params | {"num_hidden_layers": 2, "rms_norm_eps": 1e-6}
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}
    taps = {"target_layer_ids": TAPS, "mask_token_id": MASK}
    config = transformers.AutoConfig.for_model(
        "muse_glimmer_assistant", **copy.deepcopy(sizes), **taps, layer_types=["full_attention"] * 2
    )
    body = _randomised(transformers.AutoModel.from_config(config))
    tensors = _renamed(body, {"encoder.fc": "fc", "encoder.output_norm_enc": "hidden_norm"})
    written = sizes | {"model_type": "qwen3", "block_size": block}
    written |= {"num_target_layers": params["num_hidden_layers"]}
    vocabulary, width = params["vocab_size"], params["hidden_size"]
    ends = torch.nn.ModuleDict(
        {"embed_tokens": target.model.embed_tokens, "lm_head": target.lm_head}
    )
    if is_dspark:
        ends = torch.nn.ModuleDict(
            {
                "embed_tokens": torch.nn.Embedding(vocabulary, width),
                "lm_head": torch.nn.Linear(width, vocabulary, bias=False),
                "markov_w1": torch.nn.Embedding(vocabulary, RANK),
                "markov_w2": torch.nn.Linear(RANK, vocabulary, bias=False),
                "confidence_head": torch.nn.Linear(width + RANK, 1),
            }
        )
        tensors |= _renamed(_randomised(ends), {"markov_": "markov_head.markov_"})
        written |= taps | {"architectures": ["Qwen3DSparkModel"], "markov_rank": RANK}
    else:
        written |= {"architectures": ["DFlashDraftModel"], "dflash_config": taps}
    (folder / "draft").mkdir()
    (folder / "draft" / "config.json").write_text(json.dumps(written))
    save_file(tensors, folder / "draft" / "model.safetensors")

    @torch.no_grad()
    def logits(tokens, drafts, dtype):
        model, own, outer = _in(dtype, target, body, ends)
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        context = torch.cat([states[layer + 1] for layer in TAPS], dim=-1)
        masked = torch.tensor([[tokens[-1], *[MASK] * min(len(drafts), block - 1)]])
        hidden = own(outer.embed_tokens(masked), context, use_cache=False).last_hidden_state[0]
        if not is_dspark:
            return outer.lm_head(hidden[1:]).float().numpy()
        before = torch.tensor([tokens[-1], *drafts[:-1]])
        found = outer.lm_head(hidden[: len(drafts)]) + outer.markov_w2(outer.markov_w1(before))
        return found.float().numpy()

    return Pair(folder / "target", folder / "draft", logits)


def _head_names(family, layers):
    if not family.startswith("qwen"):
        own = f"model.layers.{layers}."
        return {
            "mtp_block.": own,
            "post_norm": f"{own}shared_head.norm",
            "e": f"{own}e",
            "h": f"{own}h",
        }
    norms = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
    return norms | {"eh_proj": "mtp.fc", "mtp_block": "mtp.layers.0", "post_norm": "mtp.norm"}


def head_pair(folder, family, params):
    """The head is an MtpLayer, which drafts one token after another."""
    target = reference.initialise(family, params)
    target.save_pretrained(folder)
    layers = target.model.layers
    like = max(n for n, layer in enumerate(layers) if hasattr(layer, "self_attn"))
    head = _randomised(MtpLayer(target.config, type(layers[like]), type(target.model.norm), like))
    tensors = load_file(folder / "model.safetensors")
    tensors |= _renamed(head, _head_names(family, len(layers)))
    save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def logits(tokens, drafts, dtype):
        model, own = _in(dtype, target, head)
        hidden, found = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
        for count in range(len(drafts)):
            ids = torch.tensor([[*tokens[1:], *drafts[:count]]])
            positions = torch.arange(ids.shape[1])[None]
            axes = positions.expand(3, 1, -1) if family.startswith("qwen3_5") else positions
            rope = model.model.rotary_emb(hidden, axes)
            mask = torch.full([ids.shape[1]] * 2, -torch.inf, dtype=dtype).triu(1)[None, None]
            last = own(model.model.embed_tokens(ids), hidden, rope, mask, positions, None)[:, -1:]
            hidden = torch.cat([hidden, last], dim=1)
            found.append(model.lm_head(last[0]))
        return torch.cat(found).float().numpy()

    return Pair(folder, "mtp", logits)


def model_pair(folder, params, own_params):
    """A smaller model of another family."""
    reference.initialise("qwen3", params).save_pretrained(folder / "target")
    (small := reference.initialise("llama", own_params)).save_pretrained(folder / "draft")

    @torch.no_grad()
    def logits(tokens, drafts, dtype):
        (own,) = _in(dtype, small)
        found = own(torch.tensor([[*tokens, *drafts[:-1]]])).logits
        return found[0, len(tokens) - 1 :].float().numpy()

    return Pair(folder / "target", folder / "draft", logits)


_QWEN3 = AWKWARD["tiny"][1] | {"num_hidden_layers": 4}
_SMALLER = _QWEN3 | {"num_hidden_layers": 2, "hidden_size": 40, "head_dim": 24}
PAIRS = {
    "smaller": partial(model_pair, params=_QWEN3, own_params=_SMALLER),
    "dflash": partial(block_pair, params=_QWEN3, block=6, is_dspark=False),
    "dspark": partial(block_pair, params=_QWEN3, block=4, is_dspark=True),
    **{
        name: partial(head_pair, family=name, params=FAMILIES[name][1])
        for name in ("qwen3_5_text", "qwen3_5_moe_text", "glm4_moe", "glm4_moe_lite")
    },
}
# Every token goes to every expert, so that rounding on a GPU cannot change a row's choice of them.
_GLM = FAMILIES["glm4_moe_lite"][1] | {"n_routed_experts": 4, "num_experts_per_tok": 4}
GPU_PAIRS = {
    **{name: PAIRS[name] for name in ("dflash", "dspark", "smaller")},
    "mtp": PAIRS["qwen3_5_text"],
    "glm-mtp": partial(head_pair, family="glm4_moe_lite", params=_GLM),
}
