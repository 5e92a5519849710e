# OLMoE: Llama, with experts, and a norm across all heads of queries and of keys.
version: 1
extends: llama
model_type: olmoe
params:
  vocab_size: 50304
  hidden_size: 2048
  intermediate_size: 2048
  num_hidden_layers: 16
  num_attention_heads: 16
  num_experts: 64
  num_experts_per_tok: 8
  norm_topk_prob: false
  max_position_embeddings: 4096
  rms_norm_eps: 1e-5
  clip_qkv: null
config:
  aliases: {num_local_experts: num_experts}
weights:
  unstack:
    experts.gate_up_proj: [experts.$expert.gate_proj.weight, experts.$expert.up_proj.weight]
    experts.down_proj: [experts.$expert.down_proj.weight]
blocks:
  qk_norm:
    - q: {op: rms_norm, in: q, weight: q_norm, eps: rms_norm_eps}
    - k: {op: rms_norm, in: k, weight: k_norm, eps: rms_norm_eps}
    - if: clip_qkv != null
      steps:
        - q: clamp(q, -clip_qkv, clip_qkv)
        - k: clamp(k, -clip_qkv, clip_qkv)
        - v: clamp(v, -clip_qkv, clip_qkv)
  mlp:
    - scores: {op: linear, in: h, weight: gate, size: num_experts}
    - chosen: {op: route, in: scores, top: num_experts_per_tok, normalize: norm_topk_prob}
    - out:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: intermediate_size}}
