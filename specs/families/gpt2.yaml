# GPT-2: learned positions, LayerNorm, and matrices that are stored transposed.
version: 1
model_type: gpt2
params:
  vocab_size: 50257
  hidden_size: 768
  intermediate_size: {default: 4 * hidden_size}
  num_hidden_layers: 12
  num_attention_heads: 12
  activation_function: gelu_new
  max_position_embeddings: 1024
  layer_norm_epsilon: 1e-5
  tie_word_embeddings: true
  scale_attn_weights: true
  scale_attn_by_inverse_layer_idx: false
config:
  aliases:
    n_embd: hidden_size
    n_inner: intermediate_size
    n_layer: num_hidden_layers
    n_head: num_attention_heads
    n_positions: max_position_embeddings
  require: {sliding_window: null, layer_types: full_attention}  # transformers' cache reads these
  ignore: [n_ctx, n_special, predict_special_tokens, reorder_and_upcast_attn, summary_*]
functions:
  act(t): activation(activation_function, t)
weights:
  tie: {lm_head: transformer.wte, if: tie_word_embeddings}
  rename: {wte: transformer.wte, wpe: transformer.wpe, h: transformer.h, ln_f: transformer.ln_f}
  ignore: ["*.attn.bias", "*.attn.masked_bias"]  # causal masks
blocks:
  # These two read h, and leave their result in `out`.
  attention:
    - qkv: {op: linear, in: h, weight: c_attn, size: 3 * hidden_size, bias: true, transposed: true}
    - q, k, v: {op: split, in: qkv, sizes: [hidden_size, hidden_size, hidden_size]}
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim, scale: head_scale * layer_scale}
    - out: {op: linear, in: a, weight: c_proj, size: hidden_size, bias: true, transposed: true}
  mlp:
    - up: {op: linear, in: h, weight: c_fc, size: intermediate_size, bias: true, transposed: true}
    - up: act(up)
    - out: {op: linear, in: up, weight: c_proj, size: hidden_size, bias: true, transposed: true}
model:
  - x: {op: embed, in: tokens, weight: transformer.wte, rows: vocab_size, size: hidden_size}
  - place:
      op: embed
      in: positions
      weight: transformer.wpe
      rows: max_position_embeddings
      size: hidden_size
  - x: x + place
  - repeat: num_hidden_layers
    prefix: transformer.h.$layer
    let:
      head_dim: hidden_size // num_attention_heads
      head_scale: head_dim ** -0.5 if scale_attn_weights else 1
      layer_scale: 1 / (layer + 1) if scale_attn_by_inverse_layer_idx else 1
    steps:
      - h: {op: layer_norm, in: x, weight: ln_1, eps: layer_norm_epsilon, bias: true}
      - {use: attention, prefix: attn}
      - x: x + out
      - h: {op: layer_norm, in: x, weight: ln_2, eps: layer_norm_epsilon, bias: true}
      - {use: mlp, prefix: mlp}
      - x: x + out
  - h: {op: layer_norm, in: x, weight: transformer.ln_f, eps: layer_norm_epsilon, bias: true}
  - logits: {op: linear, in: h, weight: lm_head, size: vocab_size}
