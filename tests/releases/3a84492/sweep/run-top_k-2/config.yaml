seed: 1
output: "sweep/run-top_k-2"
model:
  vocab_size: 280
  context_length: 16
  emb_dim: 8
  num_layers: 1
  num_heads: 2
  num_kv_heads: 2
  head_dim: 4
  dropout: 0.1
  qkv_bias: false
  positions: "rope"
  rope_theta: 10000.0
  qk_norm: true
  norm_eps: 1.0e-06
  tie_embeddings: false
moe:
  num_experts: 4
  top_k: 2
  use_noisy_top_k: true
  expert_dim: 8
  activation: "swiglu"
  normalize_top_k: true
  balance_loss: "switch"
  balance_weight: 0.01
  z_loss_weight: 0.0
  balance_counts: "micro_batch"
  scoring: "softmax"
  selection_bias: false
  bias_rate: 0.001
  num_groups: 1
  top_groups: 1
  shared_experts: 0
  capacity_factor: 0.0
data:
  train: ["/tmp/conclave-release/tokens"]
  weights: []
  validation: []
  validation_fraction: 0.1
  tokenizer: "/tmp/conclave-release/tokens"
  shuffle: true
train:
  steps: 2
  batch_size: 4
  micro_batch_size: 2
  precision: "fp32"
  kernels: "tuned"
  recompute: false
  cuda_graph: false
  init_from: null
  log_every: 1
  eval_every: 250
  stop_after_skips: 5
optimizer:
  lr: 0.01
  min_lr: 0.001
  schedule: "cosine"
  warmup_steps: 2
  decay_fraction: 0.2
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip_norm: 1.0
parallel:
  expert: "auto"
  device: "cpu"
  backend: "auto"
  timeout_seconds: 300.0
  overlap: true
  rebalance_every: 100
  reproducible: false
checkpoint:
  every: 500
  keep: 3
