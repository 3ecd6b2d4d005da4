# Benchmark shape "hybrid": Qwen3.5's layers. scripts/benchmark runs it beside PyTorch and supplies
# the data.
model:
  vocab_size: 4096
  context_length: 2048
  emb_dim: 512
  num_layers: 4
  num_heads: 4
  num_kv_heads: 2
  head_dim: 128
  dropout: 0
  positions: rope
  rope_dim: 32
  qk_norm: true
  attention_gate: true
  zero_centered_norms: true
  delta_layers: [0, 1, 2]
  recurrent_heads: 8
  recurrent_key_heads: 4
moe:
  num_experts: 8
  top_k: 2
  expert_dim: 512
  shared_experts: 1
  shared_gate: true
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
