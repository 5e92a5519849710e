# Convolutions and recurrences as no family has them.
model:
  - x: {op: embed, in: tokens, weight: words, rows: 211, size: 72}
  - x: x * 8
  # The widest of each, with a decay for each key dim, rope after a convolution, and fused norms.
  - q: {op: linear, in: x, weight: q, size: 512}
  - k: {op: linear, in: x, weight: k, size: 512}
  - v: {op: linear, in: x, weight: v, size: 136}
  - v: {op: rms_norm, in: v, weight: null, eps: 0.01}
  - v: {op: convolution, in: v, weight: long, width: 8, bias: true}
  - v: {op: rope, in: v, head_dim: 34, frequencies: {rope_theta: 300}}
  - q: {op: rope, in: q, head_dim: 256, frequencies: {rope_theta: 300}}
  - k: {op: rms_norm, in: k, weight: k_norm, eps: 0.01, group: 256}
  - decay: {op: linear, in: x, weight: decay, size: 512}
  - write: {op: linear, in: x, weight: write, size: 2}
  - erase: {op: linear, in: x, weight: erase, size: 2}
  - y:
      op: recurrence
      q: q
      k: k / 18
      v: v
      key_dim: 256
      value_dim: 68
      decay: -softplus(decay - 3)
      write: tanh(write)
      erase: sigmoid(erase)
  - out: {op: linear, in: y, weight: out, size: 72}
  - x: x + out
  # More columns than one unit for each SM would hold at the narrowest, of which all share one key.
  - q: {op: linear, in: x, weight: shared, size: 4}
  - v: {op: linear, in: x, weight: values, size: 4160}
  - rate: {op: linear, in: x, weight: rate, size: 65}
  - y:
      {op: recurrence, q: q, k: tanh(q), v: v, key_dim: 4, value_dim: 64, decay: -sigmoid(rate),
       write: sigmoid(rate)}
  - out: {op: linear, in: y, weight: back, size: 72}
  - mixed: {op: convolution, in: x * tanh(out), weight: short, width: 2}
  - logits: {op: linear, in: x + out + mixed, weight: head, size: 211}
