# Granite 4.0-H's architecture, small enough to train on a CPU.
#   conclave train configs/families/granite-hybrid.yaml data.train=TEXT
model:
  family: granitemoehybrid
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: none
  embedding_multiplier: 12
  residual_multiplier: 0.22
  logits_divisor: 2
  attention_scale: 0.03125
  tie_embeddings: true
  num_kv_heads: 2
  mamba_layers: [0, 1, 3]
  recurrent_heads: 8
  recurrent_key_heads: 1
  recurrent_conv_bias: true
moe:
  use_noisy_top_k: false
  activation: swiglu
  num_experts: 16
  top_k: 4
  expert_dim: 64
  shared_experts: 1
  shared_dim: 128
optimizer:
  lr: 0.002
