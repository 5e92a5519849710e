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
chat:
  reasoning:
    - {when: "[/THINK]", start: "[THINK]", end: "[/THINK]"}
  tool_calls:
    - when: "[CALL_ID]"  # as in Mistral Small 3.2
      forms:
        - "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"
        - "[TOOL_CALLS]$name[ARGS]$arguments"
      id_length: 9
    - when: "[ARGS]"  # later models
      forms: ["[TOOL_CALLS]$name[ARGS]$arguments"]
    - when: "[TOOL_CALLS]"  # earlier ones, as in Mistral 7B v0.3 and Nemo
      start: "[TOOL_CALLS]["
      forms:
        - '{"name": "$name", "arguments": $arguments}'
        - '{"name": "$name", "arguments": $arguments, "id": "$id"}'
        - '{"arguments": $arguments, "name": "$name"}'
      separator: ", "
      end: "]"
      id_length: 9
blocks:
  attend:
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim, window: window(layer)}
