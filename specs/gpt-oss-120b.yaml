version: 1
extends: gpt_oss
checkpoint: openai/gpt-oss-120b
quantize: {format: mxfp4, except: [self_attn]}
