version: 1
extends: qwen2_moe
checkpoint: Qwen/Qwen1.5-MoE-A2.7B-Chat
params:
  rope_parameters: {rope_theta: 1000000}
