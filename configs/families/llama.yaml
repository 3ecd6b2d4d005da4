# Llama 3's dense architecture, small enough to train on a CPU.
#   conclave train configs/families/llama.yaml data.train=TEXT
model:
  family: llama
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  rope_theta: 500000
  rope_scaling: llama3
  rope_factor: 4
  rope_original_context: 64
  norm_eps: 1.0e-5
moe:
  activation: swiglu
  use_noisy_top_k: false
  num_experts: 1
  expert_dim: 384
  balance_loss: none
optimizer:
  lr: 0.002
