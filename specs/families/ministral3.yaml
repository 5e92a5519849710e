# Ministral 3 and Devstral Small 2, alone or inside a multimodal checkpoint: Mistral with YaRN, and
# queries that grow with each multiple of the original context.
version: 1
extends: mistral
model_type: ministral3
params:
  vocab_size: 131072
  num_hidden_layers: 34
  head_dim: 128
  max_position_embeddings: 262144
  rms_norm_eps: 1e-5
  sliding_window: null
  rope_parameters:
    rope_type: yarn
    rope_theta: 1000000
    factor: 16.0
    mscale: 1.0
    mscale_all_dim: 1.0
    original_max_position_embeddings: 16384
    llama_4_scaling_beta: 0.1
config:
  wrappers: [mistral3]
  replaced_whole:
    rope_parameters: {rope_type: default, rope_theta: 10000}
  require: {layer_types: null}
  ignore: [rope_parameters.max_position_embeddings]  # a copy, which transformers does not read
weights:
  rename:
    language_model.model: model
    language_model.lm_head: lm_head
    model.language_model: model
  ignore: ["*vision_tower.*", "*multi_modal_projector.*"]
blocks:
  rope:
    - q: {op: rope, in: q, head_dim: head_dim, frequencies: rope_parameters, grow: true}
    - k: {op: rope, in: k, head_dim: head_dim, frequencies: rope_parameters}
