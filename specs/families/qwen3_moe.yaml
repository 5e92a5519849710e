# Qwen3-MoE: Qwen3, with experts in place of the MLP in all layers or some.
version: 1
extends: qwen3
model_type: qwen3_moe
params:
  hidden_size: 2048
  intermediate_size: 6144  # of a dense layer
  moe_intermediate_size: 768
  num_hidden_layers: 24
  num_key_value_heads: 4
  head_dim: {default: hidden_size // num_attention_heads}
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: false
  decoder_sparse_step: 1
  mlp_only_layers: []
  max_window_layers: 0
config:
  aliases: {num_local_experts: num_experts}
  require: {layer_types: null}
  ignore: [max_window_layers]
weights:
  unstack:
    experts.gate_up_proj: [experts.$expert.gate_proj.weight, experts.$expert.up_proj.weight]
    experts.down_proj: [experts.$expert.down_proj.weight]
blocks:
  mlp:
    - if: layer in mlp_only_layers or num_experts == 0 or (layer + 1) % decoder_sparse_step != 0
      steps:
        - {use: gated_mlp, let: {mlp_size: intermediate_size}}
      else:
        - use: mixture
  mixture:
    - scores: {op: linear, in: h, weight: gate, size: num_experts}
    - chosen: {op: route, in: scores, top: num_experts_per_tok, normalize: norm_topk_prob}
    - out:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: moe_intermediate_size}}
