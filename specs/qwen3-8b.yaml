version: 1
extends: qwen3
checkpoint: Qwen/Qwen3-8B
params:
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 40960
  rope_parameters: {rope_theta: 1000000}
