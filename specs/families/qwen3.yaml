# Qwen3: a norm on each query and key head, and a window that is usually switched off.
version: 1
extends: mistral
model_type: qwen3
params:
  vocab_size: 151936
  intermediate_size: 22016
  num_key_value_heads: 32
  head_dim: 128
  max_position_embeddings: 32768
  use_sliding_window: false
  max_window_layers: 28  # the first layer that slides
config:
  switches: {sliding_window: use_sliding_window, max_window_layers: use_sliding_window}
functions:
  slides_by_default(i): use_sliding_window and sliding_window != null and i >= max_window_layers
  window(i): sliding_window if use_sliding_window and slides(i) else null
blocks:
  qk_norm:
    - q: {op: rms_norm, in: q, weight: q_norm, eps: rms_norm_eps, group: head_dim}
    - k: {op: rms_norm, in: k, weight: k_norm, eps: rms_norm_eps, group: head_dim}
