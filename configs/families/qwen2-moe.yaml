# Qwen2-MoE's architecture, small enough to train on a CPU.
#   conclave train configs/families/qwen2-moe.yaml data.train=TEXT
model:
  family: qwen2_moe
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  qkv_bias: true
  rope_theta: 1000000
moe:
  activation: swiglu
  use_noisy_top_k: false
  num_experts: 16
  top_k: 4
  expert_dim: 48
  normalize_top_k: false
  shared_experts: 1
  shared_dim: 192
  shared_gate: true
optimizer:
  lr: 0.002
