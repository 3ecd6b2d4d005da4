# The dense Qwen2's architecture, small enough to train on a CPU.
#   conclave train configs/families/qwen2.yaml data.train=TEXT
model:
  family: qwen2
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  qkv_bias: true
moe:
  use_noisy_top_k: false
  activation: swiglu
  num_experts: 1
  top_k: 1
  expert_dim: 352
optimizer:
  lr: 0.002
