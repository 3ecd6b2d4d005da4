# MiniMax-M2's architecture, small enough to train on a CPU.
#   conclave train configs/families/minimax-m2.yaml data.train=TEXT
model:
  family: minimax_m2
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  rope_dim: 16
  rope_theta: 5000000
  qk_norm: true
  qk_norm_scope: width
moe:
  use_noisy_top_k: false
  activation: swiglu
  num_experts: 16
  top_k: 4
  expert_dim: 64
  scoring: sigmoid
  selection_bias: true
optimizer:
  lr: 0.002
