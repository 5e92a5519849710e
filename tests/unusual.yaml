# Ops in an order that no family uses, so that many do not fuse and every function is met.
params: {width: 1100, vocabulary: 777, residual: 70000}
functions:
  soft(t, cap): tanh(t / cap) * cap
model:
  - x: {op: embed, in: tokens, weight: table, rows: vocabulary, size: width}
  - x: x * sqrt(width)
  - repeat: 2
    prefix: layers.$layer
    steps:
      - g: {op: rms_norm, in: x, weight: grouped, eps: 1e-5, group: 25}
      - n: {op: rms_norm, in: g + x, weight: null, eps: 1e-5}
      - r: {op: rope, in: n, head_dim: 50, frequencies: {rope_theta: 100}}
      - a: {op: attention, q: r, k: n, v: g, head_dim: 100, scale: 0.05}
      - a: soft(a, 3) + sin(r) * cos(n) - erf(g)
      - p: {op: linear, in: a, weight: p, size: 90, bias: true}
      - q: {op: linear, in: a, weight: q, size: 90}
      - s: {op: linear, in: a, weight: s, size: 90}
      - m: clamp(p, -1, 1) * gelu(q) + relu2(s) / (1 + abs(p)) - log(1 + exp(-q ** 2))
      - if: layer == 0
        steps:
          - m: {op: rms_norm, in: m, weight: late, eps: 1e-6}
        else:
          - m: sqrt(abs(m) + 1) ** 1.5 * rsqrt(2 + sigmoid(m))
      - y: {op: linear, in: m, weight: back, size: width}
      - y: {op: rms_norm, in: y, weight: after, eps: 1e-6}
      - x: x + y + residual * layer * gelu_new(40 + y * 0) / 40
  - x: x - residual
  - logits: {op: linear, in: x, weight: table, size: vocabulary}
  - logits: soft(logits, 30)
