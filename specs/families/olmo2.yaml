# OLMo 2: Llama with its norms after each block, and one across all heads of queries and of keys.
version: 1
extends: llama
model_type: olmo2
params:
  vocab_size: 50304
  rms_norm_eps: 1e-5
blocks:
  qk_norm:
    - q: {op: rms_norm, in: q, weight: q_norm, eps: rms_norm_eps}
    - k: {op: rms_norm, in: k, weight: k_norm, eps: rms_norm_eps}
model:
  - x: {op: embed, in: tokens, weight: model.embed_tokens, rows: vocab_size, size: hidden_size}
  - repeat: num_hidden_layers
    prefix: model.layers.$layer
    let:
      q_size: num_attention_heads * head_dim
      kv_size: num_key_value_heads * head_dim
    steps:
      - h: x
      - {use: attention, prefix: self_attn}
      - h: {op: rms_norm, in: out, weight: post_attention_layernorm, eps: rms_norm_eps}
      - x: x + h
      - h: x
      - {use: mlp, prefix: mlp}
      - h: {op: rms_norm, in: out, weight: post_feedforward_layernorm, eps: rms_norm_eps}
      - x: x + h
  - h: {op: rms_norm, in: x, weight: model.norm, eps: rms_norm_eps}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
