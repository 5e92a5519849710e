"""Every family at a tiny, awkward size: its model_type, and the settings for transformers.

Windows and original contexts are shorter than the tokens that tests run, and caps are low enough
to matter.
"""

TOKENS = 70


def _sizes(hidden, heads, intermediate, layers=2, **more):
    return {
        "vocab_size": 331,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "max_position_embeddings": 128,
        **more,
    }


def _grouped(hidden, heads, kv_heads, intermediate, layers=2, **more):
    return _sizes(hidden, heads, intermediate, layers, num_key_value_heads=kv_heads, **more)


def _gpt2(hidden, heads, **more):
    sizes = {"vocab_size": 331, "n_embd": hidden, "n_head": heads, "n_layer": 2, "n_positions": 99}
    return sizes | more


def _rope(kind, theta=500.0, **more):
    return {"rope_type": kind, "rope_theta": theta, **more}


def _longrope(pairs, **more):
    short, long = ([1 + step * i for i in range(pairs)] for step in (0.1, 0.9))
    rope = _rope("longrope", short_factor=short, long_factor=long, **more)
    return {"rope_parameters": rope, "original_max_position_embeddings": 32}


_LLAMA3 = _rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=16,
)
_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=32)
_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_DELTA_NET = {
    "head_dim": 24,
    "full_attention_interval": 2,
    "linear_key_head_dim": 14,
    "linear_value_head_dim": 35,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_SHARED_EXPERT = {
    "moe_intermediate_size": 19,
    "shared_expert_intermediate_size": 44,
    "num_experts": 7,
    "num_experts_per_tok": 3,
}
_GRANITE_4 = {
    "layer_types": ["linear_attention", _FULL],
    "shared_intermediate_size": 44,
    "mamba_n_heads": 4,
    "mamba_n_groups": 1,
    "mamba_d_state": 10,
    "mamba_chunk_size": 16,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}

FAMILIES = {
    "llama-llama3-rope": ("llama", _grouped(54, 3, 1, 101, rope_parameters=_LLAMA3)),
    "llama-linear-rope": (
        "llama",
        _grouped(
            50,
            5,
            5,
            67,
            head_dim=14,
            attention_bias=True,
            mlp_bias=True,
            rope_parameters=_rope("linear", factor=3.0),
        ),
    ),
    "mistral": ("mistral", _grouped(60, 6, 2, 101, head_dim=18, sliding_window=11)),
    "mistral-no-window": ("mistral", _grouped(60, 3, 1, 37, sliding_window=None)),
    "qwen2-yarn": ("qwen2", _grouped(70, 7, 1, 101, rope_parameters=_YARN)),
    "qwen2-window": (
        "qwen2",
        _grouped(60, 6, 2, 53, 3, max_window_layers=1, tie_word_embeddings=True, **_WINDOW),
    ),
    "qwen3": (
        "qwen3",
        _grouped(52, 6, 2, 101, head_dim=22, layer_types=[_SLIDING, _FULL], **_WINDOW),
    ),
    "gemma2": (
        "gemma2",
        _grouped(
            54,
            6,
            2,
            101,
            3,
            head_dim=20,
            query_pre_attn_scalar=13,
            sliding_window=9,
            attn_logit_softcapping=1.5,
            final_logit_softcapping=2.0,
        ),
    ),
    "gemma3_text": (
        "gemma3_text",
        _grouped(
            54,
            3,
            1,
            101,
            3,
            head_dim=26,
            query_pre_attn_scalar=17,
            sliding_window=7,
            sliding_window_pattern=2,
            rope_parameters={
                _FULL: _rope("linear", 9000.0, factor=8.0),
                _SLIDING: _rope("default", 70.0),
            },
        ),
    ),
    "phi3": ("phi3", _grouped(60, 6, 2, 101, sliding_window=13)),
    "phi3-partial-longrope": (
        "phi3",
        _grouped(72, 3, 1, 53, **_longrope(9, partial_rotary_factor=0.75)),
    ),
    "olmo2": ("olmo2", _grouped(60, 6, 2, 101)),
    "smollm3": ("smollm3", _grouped(60, 6, 2, 53, 3, no_rope_layer_interval=2, **_WINDOW)),
    "granite": (
        "granite",
        _grouped(
            60,
            6,
            2,
            101,
            embedding_multiplier=12.0,
            attention_multiplier=0.2,
            residual_multiplier=0.22,
            logits_scaling=8.0,
        ),
    ),
    "gpt2": ("gpt2", _gpt2(57, 3)),
    "gpt2-scaled-by-layer": (
        "gpt2",
        _gpt2(
            50,
            5,
            n_inner=77,
            activation_function="relu",
            scale_attn_weights=False,
            scale_attn_by_inverse_layer_idx=True,
            tie_word_embeddings=False,
        ),
    ),
    "gpt_neox": ("gpt_neox", _sizes(72, 3, 101)),
    "gpt_neox-sequential": (
        "gpt_neox",
        _sizes(
            60,
            3,
            53,
            hidden_act="gelu_fast",
            use_parallel_residual=False,
            attention_bias=False,
            rope_parameters=_YARN | {"partial_rotary_factor": 0.5},
        ),
    ),
    "mixtral": ("mixtral", _grouped(60, 6, 2, 43, num_local_experts=5, sliding_window=21)),
    "qwen3_moe": (
        "qwen3_moe",
        _grouped(
            52,
            6,
            2,
            101,
            head_dim=22,
            moe_intermediate_size=37,
            num_experts=11,
            num_experts_per_tok=3,
            norm_topk_prob=True,
        ),
    ),
    "qwen3_moe-dense-layers": (
        "qwen3_moe",
        _grouped(
            42,
            3,
            1,
            53,
            4,
            moe_intermediate_size=19,
            num_experts=5,
            num_experts_per_tok=2,
            decoder_sparse_step=2,
            mlp_only_layers=[1],
            **_WINDOW,
        ),
    ),
    "olmoe": ("olmoe", _grouped(60, 6, 2, 43, num_experts=7, num_experts_per_tok=3, clip_qkv=1.2)),
    "gpt_oss": (
        "gpt_oss",
        _grouped(
            96,
            7,
            1,
            32,
            head_dim=18,
            num_local_experts=5,
            num_experts_per_tok=3,
            sliding_window=9,
            rope_parameters=_YARN | {"truncate": False},
        ),
    ),
    "olmo3": (
        "olmo3",
        _grouped(
            60,
            6,
            2,
            53,
            sliding_window=9,
            layer_types=[_SLIDING, _FULL],
            rope_parameters={_FULL: _YARN, _SLIDING: _rope("default", 70.0)},
        ),
    ),
    "qwen2_moe": (
        "qwen2_moe",
        _grouped(
            60,
            6,
            2,
            53,
            moe_intermediate_size=19,
            shared_expert_intermediate_size=44,
            num_experts=7,
            num_experts_per_tok=3,
            mlp_only_layers=[1],
            **_WINDOW,
        ),
    ),
    "qwen3_vl_text": (
        "qwen3_vl_text",
        _grouped(52, 6, 2, 101, head_dim=22, tie_word_embeddings=True, rope_parameters=_YARN),
    ),
    "ministral3": (
        "ministral3",
        _grouped(
            52,
            6,
            2,
            101,
            head_dim=22,
            rope_parameters=_rope(
                "yarn",
                factor=4.0,
                mscale=1.0,
                mscale_all_dim=1.0,
                original_max_position_embeddings=13,
                llama_4_scaling_beta=0.3,
            ),
        ),
    ),
    "glm4_moe": (
        "glm4_moe",
        _grouped(
            52,
            6,
            2,
            53,
            head_dim=20,
            attention_bias=True,
            use_qk_norm=True,
            moe_intermediate_size=19,
            n_routed_experts=7,
            n_shared_experts=2,
            num_experts_per_tok=3,
            routed_scaling_factor=2.5,
        ),
    ),
    "muse_glimmer_text": (
        "muse_glimmer_text",
        _grouped(
            54,
            6,
            2,
            101,
            head_dim=22,
            sliding_window=9,
            qk_scale_factor=1.7,
            post_norm_eps=0.01,
            output_multiplier=1.3,
            final_logit_softcapping=2.0,
        ),
    ),
    "qwen3_5_text": ("qwen3_5_text", _grouped(52, 6, 2, 101, 3, **_DELTA_NET)),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        _grouped(52, 6, 2, 53, **_SHARED_EXPERT, **_DELTA_NET | {"linear_conv_kernel_dim": 2}),
    ),
    "qwen3_next": (
        "qwen3_next",
        _grouped(
            52, 6, 2, 53, norm_topk_prob=False, mlp_only_layers=[1], **_SHARED_EXPERT, **_DELTA_NET
        ),
    ),
    "mamba2": (
        "mamba2",
        {"vocab_size": 331, "hidden_size": 42, "num_hidden_layers": 2, "chunk_size": 16}
        | {"num_heads": 4, "head_dim": 21, "n_groups": 2, "state_size": 10, "use_bias": True},
    ),
    "nemotron_h": (
        "nemotron_h",
        _grouped(
            52,
            6,
            2,
            53,
            5,
            head_dim=22,
            hybrid_override_pattern="ME*M-",
            mamba_num_heads=4,
            mamba_head_dim=18,
            n_groups=2,
            ssm_state_size=20,
            chunk_size=16,
            n_routed_experts=7,
            num_experts_per_tok=3,
            moe_intermediate_size=19,
            moe_shared_expert_intermediate_size=44,
            routed_scaling_factor=2.5,
        ),
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        _grouped(60, 6, 2, 19, num_local_experts=5, **_GRANITE_4),
    ),
    "granitemoehybrid-dense-with-rope": (
        "granitemoehybrid",
        _grouped(60, 6, 2, 19, num_local_experts=0, position_embedding_type="rope", **_GRANITE_4),
    ),
    "lfm2": (
        "lfm2",
        _grouped(60, 6, 2, 101, 3, full_attn_idxs=[1], block_multiple_of=12, conv_bias=True),
    ),
    "lfm2_moe": (
        "lfm2_moe",
        _grouped(
            60,
            6,
            2,
            53,
            layer_types=[_FULL, "conv"],
            num_dense_layers=1,
            moe_intermediate_size=19,
            num_experts=7,
            num_experts_per_tok=3,
            routed_scaling_factor=1.5,
        ),
    ),
}


def _divisible(family, settings):
    """For two or four ranks, which outnumber the KV heads and do not divide the vocabulary."""
    sizes = {"hidden_size": 72, "num_attention_heads": 4, "intermediate_size": 44}
    sizes |= {"num_key_value_heads": 2, "moe_intermediate_size": 28, "n_embd": 72, "n_head": 4}
    sizes |= {"shared_intermediate_size": 44, "linear_num_key_heads": 4, "n_groups": 4}
    sizes |= {"linear_num_value_heads": 8, "mamba_n_groups": 4}
    sizes |= {"head_dim": 36} if family == "mamba2" else {}  # twice the hidden size in all
    return family, settings | {key: size for key, size in sizes.items() if key in settings}


_FIRST_OF_EACH = dict(reversed(FAMILIES.values()))
DIVISIBLE = {f"divisible-{name}": _divisible(name, own) for name, own in _FIRST_OF_EACH.items()}
