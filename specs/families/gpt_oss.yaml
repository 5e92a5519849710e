# gpt-oss: attention sinks, a window on every other layer, YaRN, and experts with a clamped SwiGLU.
version: 1
extends: mistral
model_type: gpt_oss
params:
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 36
  num_attention_heads: 64
  head_dim: 64
  num_local_experts: 128
  num_experts_per_tok: 4
  swiglu_alpha: 1.702
  swiglu_limit: 7.0
  sliding_window: 128
  rms_norm_eps: 1e-5
  attention_bias: true
  mlp_bias: true
  rope_parameters:
    rope_type: yarn
    rope_theta: 150000
    factor: 32.0
    beta_fast: 32.0
    beta_slow: 1.0
    truncate: false
    original_max_position_embeddings: 4096
config:
  aliases: {num_experts: num_local_experts}
  replaced_whole:
    rope_parameters: {rope_type: default, rope_theta: 150000}
  ignore: [hidden_act, experts_per_token, initial_context_length]  # transformers reads none of them
functions:
  slides_by_default(i): i % 2 == 0
  act(t): t * sigmoid(swiglu_alpha * t)
weights:
  unstack:
    experts.gate_up_proj: [experts.$expert.gate_up_proj.weight]
    experts.gate_up_proj_bias: [experts.$expert.gate_up_proj.bias]
    experts.down_proj: [experts.$expert.down_proj.weight]
    experts.down_proj_bias: [experts.$expert.down_proj.bias]
chat:
  reasoning:
    - {start: <|channel|>analysis<|message|>, end: <|end|>}
  channels:
    - start: <|start|>assistant
      end: <|end|>
      content:
        - <|channel|>final<|message|>
        - <|channel|>final <|constrain|>json<|message|>
        - <|channel|>final <|constrain|>JSON<|message|>
        - <|channel|>final json<|message|>
        - <|channel|>commentary<|message|>
  tool_calls:
    - forms:  # the recipient comes after the channel or before it, and the type is optional
        - <|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments<|call|>
        - <|channel|>commentary to=functions.$name json<|message|>$arguments<|call|>
        - <|channel|>commentary to=functions.$name <|message|>$arguments<|call|>
        - <|channel|>analysis to=functions.$name <|constrain|>json<|message|>$arguments<|call|>
        - <|channel|>analysis to=functions.$name <|message|>$arguments<|call|>
        - to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments<|call|>
        - to=functions.$name<|channel|>commentary json<|message|>$arguments<|call|>
        - to=functions.$name<|channel|>commentary <|message|>$arguments<|call|>
      separator: null
blocks:
  attend:
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim, window: window(layer), sinks: sinks}
  mlp:
    - scores: {op: linear, in: h, weight: router, size: num_local_experts, bias: true}
    - chosen: {op: route, in: scores, top: num_experts_per_tok, normalize: true}
    - out:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: intermediate_size}}
  gated_mlp:
    - gate_up:
        op: linear
        in: h
        weight: gate_up_proj
        size: 2 * mlp_size
        bias: mlp_bias
        transposed: true
    - gate, up: {op: split, in: gate_up, sizes: [1, 1]}
    - out:
        op: linear
        in: act(min(gate, swiglu_limit)) * (clamp(up, -swiglu_limit, swiglu_limit) + 1)
        weight: down_proj
        size: hidden_size
        bias: mlp_bias
        transposed: true
