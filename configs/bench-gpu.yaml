# Benchmark shape "gpu": 1.56B parameters. scripts/gpu-check runs it beside PyTorch on one GPU.
model:
  vocab_size: 50304
  context_length: 2048
  emb_dim: 1024
  num_layers: 14
  num_heads: 8
  num_kv_heads: 4
  dropout: 0
  positions: rope
  qk_norm: true
moe:
  num_experts: 64
  top_k: 8
  expert_dim: 512
  activation: swiglu
  use_noisy_top_k: false
data:
  validation_fraction: 0
train:
  steps: 20
  batch_size: 8
  micro_batch_size: 8
  log_every: 1
checkpoint:
  every: 0
