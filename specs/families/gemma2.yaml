# Gemma 2: (1 + w) norms before and after each block, soft caps, and a window on every other layer.
version: 1
extends: mistral
model_type: gemma2
params:
  vocab_size: 256000
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  hidden_activation: gelu_pytorch_tanh
  hidden_act: {default: hidden_activation}
  max_position_embeddings: 8192
  tie_word_embeddings: true
  query_pre_attn_scalar: 256
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0
config:
  ignore: [hidden_act, sliding_window_size]  # older names, which transformers does not read
functions:
  slides_by_default(i): i % 2 == 0
  soft_cap(t, cap): t if cap == null else tanh(t / cap) * cap
blocks:
  attend:
    - a:
        op: attention
        q: q
        k: k
        v: v
        head_dim: head_dim
        scale: query_pre_attn_scalar ** -0.5
        score: soft_cap(score, attn_logit_softcapping)
        window: window(layer)
model:
  - x: {op: embed, in: tokens, weight: model.embed_tokens, rows: vocab_size, size: hidden_size}
  - x: x * sqrt(hidden_size)
  - repeat: num_hidden_layers
    prefix: model.layers.$layer
    let:
      q_size: num_attention_heads * head_dim
      kv_size: num_key_value_heads * head_dim
    steps:
      - h: {op: rms_norm, in: x, weight: input_layernorm, eps: rms_norm_eps, offset: 1}
      - {use: attention, prefix: self_attn}
      - h: {op: rms_norm, in: out, weight: post_attention_layernorm, eps: rms_norm_eps, offset: 1}
      - x: x + h
      - h: {op: rms_norm, in: x, weight: pre_feedforward_layernorm, eps: rms_norm_eps, offset: 1}
      - {use: mlp, prefix: mlp}
      - h: {op: rms_norm, in: out, weight: post_feedforward_layernorm, eps: rms_norm_eps, offset: 1}
      - x: x + h
  - h: {op: rms_norm, in: x, weight: model.norm, eps: rms_norm_eps, offset: 1}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
  - logits: soft_cap(logits, final_logit_softcapping)
