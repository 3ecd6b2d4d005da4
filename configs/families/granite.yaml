# The dense Granite's architecture, small enough to train on a CPU.
#   conclave train configs/families/granite.yaml data.train=TEXT
model:
  family: granite
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  embedding_multiplier: 12
  residual_multiplier: 0.22
  logits_divisor: 2
  attention_scale: 0.03125
  tie_embeddings: true
  num_kv_heads: 2
moe:
  use_noisy_top_k: false
  activation: swiglu
  num_experts: 1
  top_k: 1
  expert_dim: 352
optimizer:
  lr: 0.002
