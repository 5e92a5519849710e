version: 1
extends: gpt_oss
checkpoint: openai/gpt-oss-20b
quantize: {format: mxfp4, except: [self_attn]}
params:
  num_hidden_layers: 24
  num_local_experts: 32
