# GPT-NeoX and Pythia: LayerNorm, partial rope, and attention and the MLP side by side.
version: 1
model_type: gpt_neox
params:
  vocab_size: 50432
  hidden_size: 6144
  intermediate_size: 24576
  num_hidden_layers: 44
  num_attention_heads: 64
  hidden_act: gelu
  max_position_embeddings: 2048
  layer_norm_eps: 1e-5
  tie_word_embeddings: false
  use_parallel_residual: true
  attention_bias: true
  rope_parameters: {rope_type: default, rope_theta: 10000, partial_rotary_factor: 0.25}
config:
  aliases:
    rope_scaling: rope_parameters
    rope_parameters.type: rope_parameters.rope_type
    rotary_emb_base: rope_parameters.rope_theta
    rotary_pct: rope_parameters.partial_rotary_factor
  spellings:
    hidden_act: {gelu_fast: gelu_new}
  require:
    rope_parameters.rope_type: [default, linear, llama3, yarn, longrope]
    sliding_window: null  # transformers' cache reads these two
    layer_types: full_attention
  ignore: [rope_theta, partial_rotary_factor]  # copies, which transformers does not read
functions:
  act(t): activation(hidden_act, t)
weights:
  tie: {embed_out: gpt_neox.embed_in, if: tie_word_embeddings}
  rename: {lm_head: embed_out}
  ignore: ["*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"]
blocks:
  # These two read h, and leave their result in `out`.
  attention:
    - qkv: {op: linear, in: h, weight: query_key_value, size: 3 * hidden_size, bias: attention_bias}
    - q, k, v: {op: split, in: qkv, sizes: [head_dim, head_dim, head_dim]}  # head after head
    - q: {op: rope, in: q, head_dim: head_dim, frequencies: rope_parameters}
    - k: {op: rope, in: k, head_dim: head_dim, frequencies: rope_parameters}
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim}
    - out: {op: linear, in: a, weight: dense, size: hidden_size, bias: attention_bias}
  mlp:
    - up: {op: linear, in: h, weight: dense_h_to_4h, size: intermediate_size, bias: true}
    - out: {op: linear, in: act(up), weight: dense_4h_to_h, size: hidden_size, bias: true}
model:
  - x: {op: embed, in: tokens, weight: gpt_neox.embed_in, rows: vocab_size, size: hidden_size}
  - repeat: num_hidden_layers
    prefix: gpt_neox.layers.$layer
    let:
      head_dim: hidden_size // num_attention_heads
    steps:
      - h: {op: layer_norm, in: x, weight: input_layernorm, eps: layer_norm_eps, bias: true}
      - {use: attention, prefix: attention}
      - attended: x + out
      - h:
          op: layer_norm
          in: x if use_parallel_residual else attended
          weight: post_attention_layernorm
          eps: layer_norm_eps
          bias: true
      - {use: mlp, prefix: mlp}
      - x: attended + out
  - h: {op: layer_norm, in: x, weight: gpt_neox.final_layer_norm, eps: layer_norm_eps, bias: true}
  - logits: {op: linear, in: h, weight: embed_out, size: vocab_size}
