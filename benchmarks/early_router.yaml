# qwen3-30b-a3b with a router that reads the layer's input, so that experts load during attention.
# No checkpoint has its weights.
version: 1
extends: qwen3-30b-a3b
blocks:
  attend:
    - scores: {op: linear, in: h, weight: gate, size: num_experts}
    - chosen: {op: route, in: scores, top: num_experts_per_tok, normalize: norm_topk_prob}
    - a: {op: attention, q: q, k: k, v: v, head_dim: head_dim}
  mixture:
    - out:
        op: experts
        route: chosen
        prefix: experts.$expert
        steps:
          - {use: gated_mlp, let: {mlp_size: moe_intermediate_size}}
