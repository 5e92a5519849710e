version: 1
extends: qwen3
checkpoint: Qwen/Qwen3-0.6B
params:
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  max_position_embeddings: 40960
  tie_word_embeddings: true
  rope_parameters: {rope_theta: 1000000}
