version: 1
extends: qwen3_moe
checkpoint: Qwen/Qwen3-30B-A3B
params:
  num_hidden_layers: 48
  head_dim: 128
  norm_topk_prob: true
  max_position_embeddings: 40960
  rope_parameters: {rope_theta: 1000000}
