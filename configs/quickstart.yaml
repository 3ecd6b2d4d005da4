# About a minute on two CPU cores. scripts/quickstart supplies data.train.
model:
  context_length: 128
  emb_dim: 128
  num_layers: 3
  num_heads: 4
  dropout: 0
  positions: rope
  qk_norm: true
moe:
  num_experts: 8
  top_k: 2
  expert_dim: 128
  activation: swiglu
  use_noisy_top_k: false
data:
  validation_fraction: 0.02
train:
  steps: 1200
  batch_size: 12
  micro_batch_size: 6
  log_every: 100
  eval_every: 400
optimizer:
  lr: 4.0e-3
  warmup_steps: 50
  beta2: 0.99
checkpoint:
  every: 400
