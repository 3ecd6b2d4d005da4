# Benchmark shape "long". scripts/benchmark runs it beside PyTorch and supplies the data.
model:
  vocab_size: 4096
  context_length: 4096
  emb_dim: 256
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  qk_norm: true
moe:
  num_experts: 8
  top_k: 2
  expert_dim: 512
  activation: swiglu
  use_noisy_top_k: false
data:
  validation_fraction: 0
train:
  steps: 20
  batch_size: 2
  micro_batch_size: 1
  log_every: 1
checkpoint:
  every: 0
