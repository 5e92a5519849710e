version: 1
extends: gemma4_text
checkpoint: google/gemma-4-31B-it
params:
  hidden_size: 5376
  intermediate_size: 21504
  num_hidden_layers: 60
  num_attention_heads: 32
  num_key_value_heads: 16
  attention_k_eq_v: true
  num_global_key_value_heads: 4
  sliding_window: 1024
  max_position_embeddings: 262144
  hidden_size_per_layer_input: 0
  final_logit_softcapping: 30.0
schedule: {prefetch_tiles: 8}
