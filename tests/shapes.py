"""Small models whose sizes divide nothing that a kernel might wish them to."""

import json
from pathlib import Path

import numpy as np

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
