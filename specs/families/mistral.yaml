# Mistral: Llama, with a sliding window. The other families that have windows start from here.
version: 1
extends: llama
model_type: mistral
params:
  intermediate_size: 14336
  num_key_value_heads: 8
  max_position_embeddings: 131072
  sliding_window: 4096
  layer_types: null  # a list, in place of slides_by_default
config:
  require:
    layer_types: [full_attention, sliding_attention]
  per_layer:
    layer_types: "'sliding_attention' if slides_by_default(layer) else 'full_attention'"
functions:
  slides_by_default(i): sliding_window != null
  slides(i): layer_types[i] == 'sliding_attention' if layer_types else slides_by_default(i)
  window(i): sliding_window if slides(i) else null
blocks:
  attend:
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim, window: window(layer)}
