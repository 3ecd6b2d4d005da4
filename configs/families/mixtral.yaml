# Mixtral's architecture, small enough to train on a CPU.
#   conclave train configs/families/mixtral.yaml data.train=TEXT
model:
  family: mixtral
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  rope_theta: 1000000
  norm_eps: 1.0e-5
moe:
  activation: swiglu
  use_noisy_top_k: false
  num_experts: 8
  top_k: 2
  expert_dim: 192
optimizer:
  lr: 0.002
