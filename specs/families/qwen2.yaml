# Qwen2 and 2.5: biases on queries, keys and values, and a window that is usually switched off.
version: 1
extends: mistral
model_type: qwen2
params:
  vocab_size: 151936
  intermediate_size: 22016
  num_key_value_heads: 32
  max_position_embeddings: 32768
  qkv_bias: true
  use_sliding_window: false
  max_window_layers: 28  # the first layer that slides
config:
  switches: {sliding_window: use_sliding_window, max_window_layers: use_sliding_window}
  require: {use_mrope: false}
  ignore: [attention_bias]
functions:
  slides_by_default(i): use_sliding_window and sliding_window != null and i >= max_window_layers
  window(i): sliding_window if use_sliding_window and slides(i) else null
