# The text model of Qwen3-VL: Qwen3 with no window. Its rope has three axes, which text moves alike.
version: 1
extends: llama
model_type: qwen3_vl_text
params:
  vocab_size: 151936
  intermediate_size: 22016
  num_key_value_heads: 32
  head_dim: 128
  max_position_embeddings: 128000
  rope_parameters: {rope_theta: 500000}
config:
  wrappers: [qwen3_vl]
  ignore:  # which columns follow which axis
    - rope_parameters.mrope_section
    - rope_parameters.mrope_interleaved
    - rope_scaling.mrope_section
    - rope_scaling.mrope_interleaved
weights:
  rename: {model.language_model: model}
  ignore: ["model.visual.*"]
blocks:
  qk_norm:
    - q: {op: rms_norm, in: q, weight: q_norm, eps: rms_norm_eps, group: head_dim}
    - k: {op: rms_norm, in: k, weight: k_norm, eps: rms_norm_eps, group: head_dim}
