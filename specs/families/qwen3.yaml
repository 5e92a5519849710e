# Qwen3: Llama, with a norm on each query and key head.
version: 1
extends: llama
model_type: qwen3
params:
  vocab_size: 151936
  intermediate_size: 22016
  num_key_value_heads: 32
  head_dim: 128
  max_position_embeddings: 32768
config:
  require: {use_sliding_window: false}
blocks:
  qk_norm:
    - q: {op: rms_norm, in: q, weight: q_norm, eps: rms_norm_eps, group: head_dim}
    - k: {op: rms_norm, in: k, weight: k_norm, eps: rms_norm_eps, group: head_dim}
