version: 1
extends: qwen3_vl_text
checkpoint: Qwen/Qwen3-VL-2B-Instruct
params:
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  max_position_embeddings: 262144
  tie_word_embeddings: true
  rope_parameters: {rope_theta: 5000000}
