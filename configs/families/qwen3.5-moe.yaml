# Qwen3.5-MoE's architecture, small enough to train on a CPU.
#   conclave train configs/families/qwen3.5-moe.yaml data.train=TEXT
model:
  family: qwen3_5_moe_text
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  rope_dim: 8
  qk_norm: true
  attention_gate: true
  zero_centered_norms: true
  delta_layers: [0, 1, 2]
  recurrent_heads: 4
  recurrent_key_heads: 2
moe:
  use_noisy_top_k: false
  activation: swiglu
  num_experts: 16
  top_k: 4
  expert_dim: 64
  shared_experts: 1
  shared_gate: true
optimizer:
  lr: 0.002
