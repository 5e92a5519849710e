# Qwen3-Next: as Qwen3.5-MoE, but the delta net's inputs are fused, and grouped by key head.
version: 1
extends: qwen3_5_moe_text
model_type: qwen3_next
params:
  vocab_size: 151936
  intermediate_size: 5632  # of a dense layer
  num_hidden_layers: 48
  num_experts: 512
  num_experts_per_tok: 10
  norm_topk_prob: true
  decoder_sparse_step: 1
  mlp_only_layers: []
blocks:
  delta_inputs:
    - {use: fused_inputs, let: {group: heads // linear_num_key_heads}}
  fused_inputs:
    - qkvz: {op: linear, in: h, weight: in_proj_qkvz, size: 2 * keys + 2 * values}
    - q, k, v, z:
        op: split
        in: qkvz
        sizes: [key_dim, key_dim, group * linear_value_head_dim, group * linear_value_head_dim]
    - ba: {op: linear, in: h, weight: in_proj_ba, size: 2 * heads}
    - b, a: {op: split, in: ba, sizes: [group, group]}
  mlp:
    - if: layer in mlp_only_layers or num_experts == 0 or (layer + 1) % decoder_sparse_step != 0
      steps:
        - {use: gated_mlp, let: {mlp_size: intermediate_size}}
      else:
        - {use: mixture, let: {normalize: norm_topk_prob}}
