# LFM2-MoE: LFM2, with experts that are chosen by biased sigmoids after the first few layers.
version: 1
extends: lfm2
model_type: lfm2_moe
params:
  hidden_size: 2048
  intermediate_size: 7168  # of a dense layer
  moe_intermediate_size: 1792
  num_dense_layers: 2
  num_experts: 32
  num_experts_per_tok: 4
  use_expert_bias: true
  norm_topk_prob: true
  routed_scaling_factor: 1.0
weights:
  unstack:
    experts.gate_up_proj: [experts.$expert.gate_proj.weight, experts.$expert.up_proj.weight]
    experts.down_proj: [experts.$expert.down_proj.weight]
blocks:
  mlp:
    - if: layer < num_dense_layers
      steps: [{use: gated_mlp, let: {mlp_size: intermediate_size}}]
      else: [{use: mixture}]
  mixture:
    - scores: {op: linear, in: h, weight: gate, size: num_experts}
    - scores: sigmoid(scores)
    - if: use_expert_bias
      steps:
        - correction: {op: weight, name: expert_bias, size: num_experts}
    - chosen:
        op: route
        in: scores
        rank_by: scores + correction if use_expert_bias else scores
        top: num_experts_per_tok
        softmax: false
        normalize: norm_topk_prob
    - routed:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps: [{use: gated_mlp, let: {mlp_size: moe_intermediate_size}}]
    - out: routed * routed_scaling_factor
