# OLMoE's architecture, small enough to train on a CPU.
#   conclave train configs/families/olmoe.yaml data.train=TEXT
model:
  family: olmoe
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  qk_norm: true
  qk_norm_scope: width
  norm_eps: 1.0e-5
moe:
  activation: swiglu
  use_noisy_top_k: false
  num_experts: 16
  top_k: 4
  expert_dim: 64
  normalize_top_k: false
  z_loss_weight: 0.001
optimizer:
  lr: 0.002
