# Llama 2 and 3, SmolLM2, and the blocks that other decoder families start from.
version: 1
model_type: llama
params:
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: {default: num_attention_heads}
  head_dim: {default: hidden_size // num_attention_heads}
  hidden_act: silu
  max_position_embeddings: 2048
  rms_norm_eps: 1e-6
  tie_word_embeddings: false
  attention_bias: false
  qkv_bias: {default: attention_bias}
  mlp_bias: false
  rope_parameters: {rope_type: default, rope_theta: 10000}
config:
  aliases:
    rope_scaling: rope_parameters
    rope_parameters.type: rope_parameters.rope_type
    rope_theta: rope_parameters.rope_theta
    partial_rotary_factor: rope_parameters.partial_rotary_factor
  require:
    rope_parameters.rope_type: [default, linear, llama3, yarn, longrope]
    rope_parameters.partial_rotary_factor: 1
    rope_interleaved: false
    sliding_window: null
    use_sliding_window: [false, true]  # either, as long as there is no window
    layer_types: full_attention
  ignore: [pretraining_tp, is_llama_config]
functions:
  act(t): activation(hidden_act, t)
weights:
  tie: {lm_head: model.embed_tokens, if: tie_word_embeddings}
  ignore: ["*.rotary_emb.inv_freq"]
chat:  # the other families inherit these, since fine-tunes of any of them borrow Qwen's forms
  reasoning: [{when: </think>, start: <think>, end: </think>}]
  tool_calls:
    - when: <parameter=  # Qwen's XML, as in Qwen3-Coder
      forms: ["<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>"]
      parameter: "<parameter=$key>\n$value\n</parameter>\n"
      separator: "\n"
    - when: <tool_call>  # Qwen's JSON, as in Qwen2.5, Qwen3, SmolLM3 and Hermes
      forms:
        - "<tool_call>\n{\"name\": \"$name\", \"arguments\": $arguments}\n</tool_call>"
        - '<tool_call> {"arguments": $arguments, "name": "$name"} </tool_call>'
        - '<tool_call> {"name": "$name"} </tool_call>'
      separator: "\n"
    - when: <|start_header_id|>  # Llama 3, whose template takes one call in a turn
      forms:
        - '{"name": "$name", "parameters": $arguments}'
        - '{"name": "$name", "arguments": $arguments}'
        - '{"type": "function", "name": "$name", "parameters": $arguments}'
        - '<|python_tag|> {"name": "$name", "parameters": $arguments}'
        - '<|python_tag|> {"type": "function", "name": "$name", "parameters": $arguments}'
        - '; {"name": "$name", "parameters": $arguments}'
      separator: null
      unmarked: true
blocks:
  # These two read h, and leave their result in `out`.
  attention:
    - use: qkv
    - use: qk_norm
    - use: rope
    - use: attend
    - out: {op: linear, in: a, weight: o_proj, size: hidden_size, bias: attention_bias}
  mlp: [{use: gated_mlp, let: {mlp_size: intermediate_size}}]
  # Their parts, which a family can replace one by one.
  qkv:
    - q: {op: linear, in: h, weight: q_proj, size: q_size, bias: qkv_bias}
    - k: {op: linear, in: h, weight: k_proj, size: kv_size, bias: qkv_bias}
    - v: {op: linear, in: h, weight: v_proj, size: kv_size, bias: qkv_bias}
  qk_norm: []
  rope:
    - q: {op: rope, in: q, head_dim: head_dim, frequencies: rope_parameters}
    - k: {op: rope, in: k, head_dim: head_dim, frequencies: rope_parameters}
  attend:
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim}
  gated_mlp:
    - gate: {op: linear, in: h, weight: gate_proj, size: mlp_size, bias: mlp_bias}
    - up: {op: linear, in: h, weight: up_proj, size: mlp_size, bias: mlp_bias}
    - out: {op: linear, in: act(gate) * up, weight: down_proj, size: hidden_size, bias: mlp_bias}
model:
  - x: {op: embed, in: tokens, weight: model.embed_tokens, rows: vocab_size, size: hidden_size}
  - repeat: num_hidden_layers
    prefix: model.layers.$layer
    let: {q_size: num_attention_heads * head_dim, kv_size: num_key_value_heads * head_dim}
    steps:
      - h: {op: rms_norm, in: x, weight: input_layernorm, eps: rms_norm_eps}
      - {use: attention, prefix: self_attn}
      - x: x + out
      - h: {op: rms_norm, in: x, weight: post_attention_layernorm, eps: rms_norm_eps}
      - {use: mlp, prefix: mlp}
      - x: x + out
  - h: {op: rms_norm, in: x, weight: model.norm, eps: rms_norm_eps}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
