# SmolLM3: every fourth layer goes without rope, and may have a window instead.
version: 1
extends: mistral
model_type: smollm3
params:
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 4
  max_position_embeddings: 32768
  tie_word_embeddings: true
  use_sliding_window: false
  sliding_window: null
  no_rope_layer_interval: 4
  no_rope_layers: null  # in place of the interval: 1 for each layer with rope, and else 0
  rope_parameters: {rope_theta: 2000000}
config:
  per_layer:
    no_rope_layers: 1 if rotates_by_default(layer) else 0
  ignore: [max_window_layers]
functions:
  rotates_by_default(i): (i + 1) % no_rope_layer_interval != 0
  rotates(i): no_rope_layers[i] if no_rope_layers else rotates_by_default(i)
  slides_by_default(i): use_sliding_window and sliding_window != null and not rotates(i)
blocks:
  rope:
    - if: rotates(layer)
      steps:
        - q: {op: rope, in: q, head_dim: head_dim, frequencies: rope_parameters}
        - k: {op: rope, in: k, head_dim: head_dim, frequencies: rope_parameters}
