version: 1
extends: llama
checkpoint: meta-llama/Llama-3.2-1B  # gated: accept its licence on the Hub, then `hf auth login`
params:
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 131072
  rms_norm_eps: 1e-5
  tie_word_embeddings: true
  rope_parameters:
    rope_type: llama3
    rope_theta: 500000
    factor: 32
    low_freq_factor: 1
    high_freq_factor: 4
    original_max_position_embeddings: 8192
