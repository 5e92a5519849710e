# Gemma 3, alone or inside its multimodal checkpoint: Gemma 2 with norms on queries and keys in
# place of soft caps, and a rope base of their own for the layers that slide.
version: 1
extends: gemma2
model_type: gemma3_text
params:
  vocab_size: 262208
  max_position_embeddings: 131072
  sliding_window_pattern: 6  # every sixth layer sees the whole context
  attn_logit_softcapping: null
  final_logit_softcapping: null
  rope_parameters:
    rope_type: null  # these two are given for each type of layer instead
    rope_theta: null
    full_attention: {rope_type: default, rope_theta: 1000000}
    sliding_attention: {rope_type: default, rope_theta: 10000}
config:
  wrappers: [gemma3]
  aliases:
    rope_scaling: rope_parameters.full_attention
    rope_theta: rope_parameters.full_attention.rope_theta
    rope_local_base_freq: rope_parameters.sliding_attention.rope_theta
    rope_parameters.rope_theta: rope_parameters.full_attention.rope_theta
    rope_parameters.full_attention.type: rope_parameters.full_attention.rope_type
    rope_parameters.sliding_attention.type: rope_parameters.sliding_attention.rope_type
  require:
    attn_logit_softcapping: null
    rope_parameters.rope_type: null  # these two do not say which layers they are for
    rope_parameters.rope_theta: null
    rope_parameters.full_attention.truncate: true  # transformers does not read these two
    rope_parameters.sliding_attention.truncate: true
    rope_parameters.full_attention.rope_type: [default, linear, llama3, yarn, longrope]
    rope_parameters.sliding_attention.rope_type: [default, linear, llama3, yarn, longrope]
    rope_parameters.full_attention.partial_rotary_factor: 1
    rope_parameters.sliding_attention.partial_rotary_factor: 1
  ignore: [_sliding_window_pattern]  # a copy, which transformers does not read
functions:
  slides_by_default(i): (i + 1) % sliding_window_pattern != 0
  frequencies(i): rope_parameters['sliding_attention' if slides(i) else 'full_attention']
weights:
  rename:
    language_model.model: model
    language_model.lm_head: lm_head
    model.language_model: model
  ignore: ["*vision_tower.*", "*multi_modal_projector.*"]
blocks:
  qk_norm:
    - q: {op: rms_norm, in: q, weight: q_norm, eps: rms_norm_eps, group: head_dim, offset: 1}
    - k: {op: rms_norm, in: k, weight: k_norm, eps: rms_norm_eps, group: head_dim, offset: 1}
  rope:
    - q: {op: rope, in: q, head_dim: head_dim, frequencies: frequencies(layer)}
    - k: {op: rope, in: k, head_dim: head_dim, frequencies: frequencies(layer)}
