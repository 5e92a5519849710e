# Mamba-2, with no attention at all. The hybrid families that have its layers start from here.
version: 1
extends: llama
model_type: mamba2
params:
  vocab_size: 32768
  num_hidden_layers: 64
  max_position_embeddings: 1048576  # it has no limit of its own
  num_heads: 128
  head_dim: 64
  state_size: 128
  n_groups: 8
  conv_kernel: 4
  use_conv_bias: true
  use_bias: false
  layer_norm_epsilon: 1e-5
config:
  require:
    time_step_limit: [0, Infinity]
  ignore: [expand, chunk_size, intermediate_size, residual_in_fp32, rescale_prenorm_residual,
    time_step_min, time_step_max, time_step_floor, time_step_rank, number_of_conv_states]
weights:
  rename: {backbone: model, "*.embeddings": embed_tokens, "*.embedding": embed_tokens}
functions:
  mamba_act(t): act(t)
blocks:
  # It reads h, and leaves its result in `out`. `heads` and `inner`, its columns, come from a `let`.
  mamba:
    - {use: scan, let: {keys: n_groups * state_size, value_dim: inner // heads}}
    - y: y * silu(z)
    - y: {op: rms_norm, in: y, weight: null, eps: layer_norm_epsilon, group: inner // n_groups}
    - scale: {op: weight, name: norm.weight, size: inner}
    - out: {op: linear, in: y * scale, weight: out_proj, size: hidden_size, bias: use_bias}
  scan:
    - all: {op: linear, in: h, weight: in_proj, size: 2 * (inner + keys) + heads, bias: use_bias}
    - z, v, k, q, dt: {op: split, in: all, sizes: [inner, inner, keys, keys, heads]}
    - v, k, q:
        {op: convolution, in: [v, k, q], weight: conv1d, width: conv_kernel, bias: use_conv_bias}
    - v: mamba_act(v)
    - dt_bias: {op: weight, name: dt_bias, size: heads}
    - dt: softplus(dt + dt_bias)
    - rate: {op: weight, name: A_log, size: heads}
    - y:
        op: recurrence
        q: mamba_act(q)
        k: mamba_act(k)
        v: v
        key_dim: state_size
        value_dim: value_dim
        decay: -exp(rate) * dt
        write: dt
    - skip: {op: weight, name: D, size: heads, repeat: value_dim}
    - y: y + skip * v
  mixer: [{use: mamba, let: {heads: num_heads, inner: num_heads * head_dim}}]
model:
  - x: {op: embed, in: tokens, weight: model.embed_tokens, rows: vocab_size, size: hidden_size}
  - repeat: num_hidden_layers
    prefix: model.layers.$layer
    steps:
      - h: {op: rms_norm, in: x, weight: norm, eps: layer_norm_epsilon}
      - {use: mixer, prefix: mixer}
      - x: x + out
  - h: {op: rms_norm, in: x, weight: model.norm_f, eps: layer_norm_epsilon}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
