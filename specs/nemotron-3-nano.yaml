version: 1
extends: nemotron_h
checkpoint: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
params:
  hidden_size: 2688
  intermediate_size: 1856
  num_key_value_heads: 2
  max_position_embeddings: 262144
  hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
  mamba_num_heads: 64
  n_routed_experts: 128
  num_experts_per_tok: 6
  moe_intermediate_size: 1856
  moe_shared_expert_intermediate_size: 3712
  routed_scaling_factor: 2.5
