version: 1
extends: muse_glimmer_text
checkpoint: meta-models/Muse-Glimmer-30B
params:
  rope_parameters: {rope_theta: 500000}
