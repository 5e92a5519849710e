# Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and a shared expert that has a gate of its own.
version: 1
extends: qwen2
model_type: qwen2_moe
params:
  hidden_size: 2048
  intermediate_size: 5632  # of a dense layer
  moe_intermediate_size: 1408
  shared_expert_intermediate_size: 5632
  num_hidden_layers: 24
  num_attention_heads: 16
  num_key_value_heads: 16
  num_experts: 60
  num_experts_per_tok: 4
  norm_topk_prob: false
  decoder_sparse_step: 1
  mlp_only_layers: []
config:
  require: {qkv_bias: [true, false]}  # which transformers reads for this family
functions:
  slides_by_default(i): use_sliding_window and i % 2 == 0 and i < max_window_layers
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
    - routed:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: moe_intermediate_size}}
    - {use: gated_mlp, prefix: shared_expert, let: {mlp_size: shared_expert_intermediate_size}}
    - shared_gate: {op: linear, in: h, weight: shared_expert_gate, size: 1}
    - out: routed + sigmoid(shared_gate) * out
