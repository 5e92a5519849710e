# Mixtral: Mistral, with experts in place of the MLP.
version: 1
extends: mistral
model_type: mixtral
params:
  num_local_experts: 8
  num_experts_per_tok: 2
  rms_norm_eps: 1e-5
  sliding_window: null
  rope_parameters: {rope_theta: 1000000}
config:
  aliases: {num_experts: num_local_experts}
  require: {layer_types: null}
weights:
  rename: {"*.block_sparse_moe": mlp, "*.w1": gate_proj, "*.w3": up_proj, "*.w2": down_proj}
  unstack:
    experts.gate_up_proj: [experts.$expert.gate_proj.weight, experts.$expert.up_proj.weight]
    experts.down_proj: [experts.$expert.down_proj.weight]
blocks:
  mlp:
    - scores: {op: linear, in: h, weight: gate, size: num_local_experts}
    - chosen: {op: route, in: scores, top: num_experts_per_tok, normalize: true}
    - out:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: intermediate_size}}
