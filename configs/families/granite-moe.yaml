# Granite-MoE's architecture, small enough to train on a CPU.
#   conclave train configs/families/granite-moe.yaml data.train=TEXT
model:
  family: granitemoe
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  tie_embeddings: true
  embedding_multiplier: 12
  residual_multiplier: 0.22
  logits_divisor: 2
  attention_scale: 0.03125
moe:
  activation: swiglu
  use_noisy_top_k: false
  num_experts: 16
  top_k: 4
  expert_dim: 64
optimizer:
  lr: 0.002
