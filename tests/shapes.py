"""Small models whose sizes divide nothing that a kernel might wish them to."""

import json
from pathlib import Path

import numpy as np

WIDE_HEADS = Path(__file__).with_name("wide_heads.yaml")
RECURRENT = Path(__file__).with_name("recurrent.yaml")
UNUSUAL = Path(__file__).with_name("unusual.yaml")


def _shape(hidden, heads, kv_heads, head_dim, intermediate, vocabulary, layers=2, **more):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": intermediate,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        **more,
    }


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}

AWKWARD = {
    "tiny": ("llama", _shape(48, 4, 2, 16, 100, 301)),
    "biases-llama3-rope": (
        "llama",
        _shape(
            126,
            7,
            1,
            18,
            203,
            1031,
            attention_bias=True,
            mlp_bias=True,
            rope_parameters=_LLAMA3_ROPE,
        ),
    ),
    "hidden-576-vocabulary-50257": (
        "llama",
        _shape(576, 9, 3, 64, 700, 50257, tie_word_embeddings=True, hidden_act="gelu"),
    ),
    "hidden-2880-head-96": ("qwen3", _shape(2880, 7, 1, 96, 2113, 517, layers=1)),
    "head-128": ("qwen3", _shape(200, 6, 2, 128, 333, 2049, attention_bias=True)),
    "head-256": ("qwen3", _shape(77, 3, 3, 256, 17000, 259, hidden_act="gelu_pytorch_tanh")),
}

# One layer of each, as a family's params.
WIDE = {
    "14b": ("qwen3", _shape(5120, 40, 8, 128, 17408, 4099, layers=1)),
    "32b": ("qwen3", _shape(5120, 64, 8, 128, 25600, 4099, layers=1)),
    "70b": ("llama", _shape(8192, 64, 8, 128, 28672, 4099, layers=1)),
}


def _real(hidden, heads, kv_heads, intermediate, vocabulary, layers, **more):
    return _shape(
        hidden, heads, kv_heads, hidden // heads, intermediate, vocabulary, layers, **more
    )


def _multi_head(hidden, heads, vocabulary, layers, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "vocab_size": vocabulary}
    return {**sizes, "num_hidden_layers": layers, **more}


_TIED = {"tie_word_embeddings": True}
_GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}

# Each family at the shape of a published model: for dense ones, a small one, as that is harder.
REAL = {
    "Llama-3.2-3B": ("llama", _real(3072, 24, 8, 8192, 128256, 28, **_TIED)),
    "Mistral-7B": ("mistral", _real(4096, 32, 8, 14336, 32000, 32)),
    "Qwen2.5-3B": ("qwen2", _real(2048, 16, 2, 11008, 151936, 36, **_TIED)),
    "Qwen3-4B": ("qwen3", _shape(2560, 32, 8, 128, 9728, 151936, 36, **_TIED)),
    "Gemma-2-2B": ("gemma2", _shape(2304, 8, 4, 256, 9216, 256000, 26)),
    "Gemma-3-4B": ("gemma3_text", _shape(2560, 8, 4, 256, 10240, 262208, 34, sliding_window=1024)),
    "Phi-3-mini": ("phi3", _real(3072, 32, 32, 8192, 32064, 32, sliding_window=2047)),
    "OLMo-2-7B": ("olmo2", _real(4096, 32, 32, 11008, 100352, 32)),
    "SmolLM3-3B": ("smollm3", _real(2048, 16, 4, 11008, 128256, 36)),
    "Granite-3-2B": (
        "granite",
        _real(2048, 32, 8, 8192, 49155, 40, attention_multiplier=1 / 64, **_GRANITE, **_TIED),
    ),
    "GPT-2-XL": ("gpt2", _multi_head(1600, 25, 50257, 48)),
    "Pythia-2.8B": ("gpt_neox", _multi_head(2560, 32, 50304, 32, intermediate_size=10240)),
    "Mixtral-8x7B, 24 of 32 layers": ("mixtral", _real(4096, 32, 8, 14336, 32000, 24)),
    "Qwen3-30B-A3B": ("qwen3_moe", _shape(2048, 32, 4, 128, 6144, 151936, 48, norm_topk_prob=True)),
    "OLMoE-1B-7B": ("olmoe", _real(2048, 16, 16, 1024, 50304, 16)),
    "gpt-oss-20b-bf16": (
        "gpt_oss",
        _shape(2880, 64, 8, 64, 2880, 201088, 24, num_local_experts=32),
    ),
}


def write_spec(folder, family, params):
    path = folder / "model.yaml"
    path.write_text(f"extends: {family}\nparams: {json.dumps(params)}\n")
    return path


def some_tokens(count, vocabulary):
    """They include the first id and the last."""
    return [
        vocabulary - 1,
        0,
        *np.random.default_rng(1).integers(vocabulary, size=count - 2).tolist(),
    ]
