version: 1
extends: olmo3
checkpoint: allenai/Olmo-3-7B-Instruct
params:
  vocab_size: 100278
  max_position_embeddings: 65536
  rms_norm_eps: 1e-6
  rope_parameters:
    full_attention:
      rope_type: yarn
      factor: 8
      attention_factor: 1.2079441541679836
      original_max_position_embeddings: 8192
