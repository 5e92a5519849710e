# Granite: Llama, with multipliers on the embeddings, the scores, the residuals and the logits.
version: 1
extends: llama
model_type: granite
params:
  embedding_multiplier: 1.0
  attention_multiplier: 1.0
  residual_multiplier: 1.0
  logits_scaling: 1.0
blocks:
  attend:
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim, scale: attention_multiplier}
model:
  - x: {op: embed, in: tokens, weight: model.embed_tokens, rows: vocab_size, size: hidden_size}
  - x: x * embedding_multiplier
  - repeat: num_hidden_layers
    prefix: model.layers.$layer
    let:
      q_size: num_attention_heads * head_dim
      kv_size: num_key_value_heads * head_dim
    steps:
      - h: {op: rms_norm, in: x, weight: input_layernorm, eps: rms_norm_eps}
      - {use: attention, prefix: self_attn}
      - x: x + out * residual_multiplier
      - h: {op: rms_norm, in: x, weight: post_attention_layernorm, eps: rms_norm_eps}
      - {use: mlp, prefix: mlp}
      - x: x + out * residual_multiplier
  - h: {op: rms_norm, in: x, weight: model.norm, eps: rms_norm_eps}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
  - logits: logits / logits_scaling
