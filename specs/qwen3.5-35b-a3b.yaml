version: 1
extends: qwen3_5_moe_text
checkpoint: Qwen/Qwen3.5-35B-A3B
params:
  max_position_embeddings: 262144
  rope_parameters: {rope_theta: 10000000}
