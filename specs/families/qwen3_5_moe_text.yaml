# The text model of Qwen3.5-MoE: Qwen3.5 with experts, and a shared one that has a gate of its own.
version: 1
extends: qwen3_5_text
model_type: qwen3_5_moe_text
params:
  hidden_size: 2048
  num_hidden_layers: 40
  num_key_value_heads: 2
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  num_experts: 256
  num_experts_per_tok: 8
config:
  wrappers: [qwen3_5_moe]
  ignore: [intermediate_size]
weights:
  unstack:
    experts.gate_up_proj: [experts.$expert.gate_proj.weight, experts.$expert.up_proj.weight]
    experts.down_proj: [experts.$expert.down_proj.weight]
blocks:
  mlp: [{use: mixture, let: {normalize: true}}]
  mixture:
    - scores: {op: linear, in: h, weight: gate, size: num_experts}
    - chosen: {op: route, in: scores, top: num_experts_per_tok, normalize: normalize}
    - routed:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: moe_intermediate_size}}
    - {use: gated_mlp, prefix: shared_expert, let: {mlp_size: shared_expert_intermediate_size}}
    - shared_gate: {op: linear, in: h, weight: shared_expert_gate, size: 1}
    - out: routed + sigmoid(shared_gate) * out
