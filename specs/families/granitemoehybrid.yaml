# Granite 4: Mamba-2 or attention, then an MLP with experts beside it, and Granite's multipliers.
version: 1
extends: mamba2
model_type: granitemoehybrid
params:
  vocab_size: 32000
  intermediate_size: 11008  # of an expert
  shared_intermediate_size: 1024
  num_hidden_layers: 32
  head_dim: {default: hidden_size // num_attention_heads}
  max_position_embeddings: 2048
  num_local_experts: 8
  num_experts_per_tok: 2
  embedding_multiplier: 1.0
  attention_multiplier: 1.0
  residual_multiplier: 1.0
  logits_scaling: 1.0
  position_embedding_type: null  # or rope
  layer_types: null  # a list; without one, all are Mamba-2
  mamba_n_heads: 128
  mamba_expand: 2
  state_size: 256
  n_groups: 1
  layer_norm_epsilon: {default: rms_norm_eps}
config:
  aliases:
    layers_block_type: layer_types
    mamba_d_state: state_size
    mamba_n_groups: n_groups
    mamba_d_conv: conv_kernel
    mamba_conv_bias: use_conv_bias
    mamba_proj_bias: use_bias
  per_layer: {layer_types: "'linear_attention'"}
  require:
    layer_types: [linear_attention, mamba, full_attention, attention]
    normalization_function: rmsnorm
  ignore: [mamba_chunk_size, mamba_d_head]  # which the other sizes decide
functions:
  attends(i): layer_types[i] in ['full_attention', 'attention'] if layer_types else false
weights:
  rename:
    "*.router.layer": router
    "*.block_sparse_moe.input_linear.weight": block_sparse_moe.experts.gate_up_proj
    "*.block_sparse_moe.output_linear.weight": block_sparse_moe.experts.down_proj
  unstack:
    experts.gate_up_proj: [experts.$expert.gate_proj.weight, experts.$expert.up_proj.weight]
    experts.down_proj: [experts.$expert.down_proj.weight]
blocks:
  rope:
    - if: position_embedding_type == 'rope'
      steps:
        - q: {op: rope, in: q, head_dim: head_dim, frequencies: rope_parameters}
        - k: {op: rope, in: k, head_dim: head_dim, frequencies: rope_parameters}
  attend:
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim, scale: attention_multiplier}
  mixer:
    - if: attends(layer)
      steps:
        - use: attention
          prefix: self_attn
          let: {q_size: num_attention_heads * head_dim, kv_size: num_key_value_heads * head_dim}
      else:
        - use: mamba
          prefix: mamba
          let: {heads: mamba_n_heads, inner: mamba_expand * hidden_size}
  mlp:
    - gate_up: {op: linear, in: h, weight: input_linear, size: 2 * mlp_size}
    - gate, up: {op: split, in: gate_up, sizes: [mlp_size, mlp_size]}
    - out: {op: linear, in: act(gate) * up, weight: output_linear, size: hidden_size}
  mixture:
    - scores: {op: linear, in: h, weight: router, size: num_local_experts}
    - chosen: {op: route, in: scores, top: num_experts_per_tok, normalize: true}
    - routed:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps: [{use: gated_mlp, let: {mlp_size: intermediate_size}}]
    - out: routed + out
model:
  - x: {op: embed, in: tokens, weight: model.embed_tokens, rows: vocab_size, size: hidden_size}
  - x: x * embedding_multiplier
  - repeat: num_hidden_layers
    prefix: model.layers.$layer
    steps:
      - h: {op: rms_norm, in: x, weight: input_layernorm, eps: rms_norm_eps}
      - use: mixer
      - x: x + out * residual_multiplier
      - h: {op: rms_norm, in: x, weight: post_attention_layernorm, eps: rms_norm_eps}
      - {use: mlp, prefix: shared_mlp, let: {mlp_size: shared_intermediate_size}}
      - if: num_local_experts > 0
        steps: [{use: mixture, prefix: block_sparse_moe}]
      - x: x + out * residual_multiplier
  - h: {op: rms_norm, in: x, weight: model.norm, eps: rms_norm_eps}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
  - logits: logits / logits_scaling
