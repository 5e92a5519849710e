# The text model of Muse Glimmer: gated attention, and (1 + w) norms around each block. Every fourth
# layer, counting back from the last, has neither a window nor rope.
version: 1
extends: mistral
model_type: muse_glimmer_text
params:
  vocab_size: 202048
  hidden_size: 6656
  intermediate_size: 19968
  num_hidden_layers: 52
  num_key_value_heads: 2
  head_dim: 128
  hidden_activation: silu
  hidden_act: {default: hidden_activation}
  rms_norm_eps: 1e-5
  post_norm_eps: 1e-8
  sliding_window: 2048
  qk_scale_factor: 3.87
  output_multiplier: 0.19611613513818404
  final_logit_softcapping: 20.0
  layer_rope_theta: null  # 0 for each layer without rope. transformers reads no more from it
config:
  wrappers: [muse_glimmer]
  per_layer:
    layer_rope_theta: rope_parameters.rope_theta if slides_by_default(layer) else 0
  ignore: [hidden_act]
functions:
  slides_by_default(i): (num_hidden_layers - 1 - i) % 4 != 0
  rotates(i): layer_rope_theta[i] if layer_rope_theta else slides_by_default(i)
weights:
  rename: {model.language_model: model}
  ignore: ["model.vision_*"]
chat:
  reasoning:
    - {start: " to=self<|message|>", end: <|eom|>}
  channels:
    - {start: <|start|>assistant, end: <|eom|>, content: [" to=user<|message|>"]}
  tool_calls:
    - forms:
        - " to=$name<|message|><atem:function_calls>\n<atem:invoke name=\"$name\">\n\
          $arguments</atem:invoke>\n</atem:function_calls>"
      parameter: "<atem:parameter name=\"$key\">$value</atem:parameter>\n"
      separator: <|eom|><|start|>assistant
blocks:
  attention:
    - use: qkv
    - use: qk_norm
    - use: rope
    - use: attend
    - gate: {op: linear, in: h, weight: gate_proj, size: q_size}
    - a: a * sigmoid(gate)
    - out: {op: linear, in: a, weight: o_proj, size: hidden_size, bias: attention_bias}
  qk_norm:
    - q: {op: rms_norm, in: q, weight: null, eps: rms_norm_eps, group: head_dim}
    - q: q * qk_scale_factor
    - k: {op: rms_norm, in: k, weight: null, eps: rms_norm_eps, group: head_dim}
  rope:
    - if: rotates(layer)
      steps:
        - q: {op: rope, in: q, head_dim: head_dim, frequencies: rope_parameters}
        - k: {op: rope, in: k, head_dim: head_dim, frequencies: rope_parameters}
model:
  - x: {op: embed, in: tokens, weight: model.embed_tokens, rows: vocab_size, size: hidden_size}
  - x: {op: rms_norm, in: x, weight: null, eps: rms_norm_eps}
  - repeat: num_hidden_layers
    prefix: model.layers.$layer
    let:
      q_size: num_attention_heads * head_dim
      kv_size: num_key_value_heads * head_dim
      post_eps: post_norm_eps
    steps:
      - h: {op: rms_norm, in: x, weight: input_layernorm, eps: rms_norm_eps, offset: 1}
      - {use: attention, prefix: self_attn}
      - h: {op: rms_norm, in: out, weight: post_attention_layernorm, eps: post_eps, offset: 1}
      - x: x + h
      - h: {op: rms_norm, in: x, weight: pre_feedforward_layernorm, eps: rms_norm_eps, offset: 1}
      - {use: mlp, prefix: mlp}
      - h: {op: rms_norm, in: out, weight: post_feedforward_layernorm, eps: post_eps, offset: 1}
      - x: x + h
  - h: {op: rms_norm, in: x, weight: model.norm, eps: rms_norm_eps}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
  - logits: tanh(logits * output_multiplier / final_logit_softcapping) * final_logit_softcapping
