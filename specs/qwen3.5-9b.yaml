version: 1
extends: qwen3_5_text
checkpoint: Qwen/Qwen3.5-9B
params:
  max_position_embeddings: 262144
  rope_parameters: {rope_theta: 10000000}
