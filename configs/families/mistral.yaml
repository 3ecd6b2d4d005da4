# Mistral's architecture, small enough to train on a CPU.
#   conclave train configs/families/mistral.yaml data.train=TEXT
model:
  family: mistral
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  rope_theta: 1000000
moe:
  use_noisy_top_k: false
  activation: swiglu
  num_experts: 1
  top_k: 1
  expert_dim: 352
optimizer:
  lr: 0.002
