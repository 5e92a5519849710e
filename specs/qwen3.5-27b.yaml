version: 1
extends: qwen3_5_text
checkpoint: Qwen/Qwen3.5-27B
params:
  hidden_size: 5120
  intermediate_size: 17408
  num_hidden_layers: 64
  num_attention_heads: 24
  linear_num_value_heads: 48
  max_position_embeddings: 262144
  rope_parameters: {rope_theta: 10000000}
