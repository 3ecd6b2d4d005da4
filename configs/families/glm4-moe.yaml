# GLM-4.5's architecture, small enough to train on a CPU.
#   conclave train configs/families/glm4-moe.yaml data.train=TEXT
model:
  family: glm4_moe
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  head_dim: 64
  rope_dim: 32
  qkv_bias: true
  qk_norm: true
  norm_eps: 1.0e-5
  dense_layers: [0]
  dense_dim: 320
moe:
  activation: swiglu
  use_noisy_top_k: false
  num_experts: 16
  top_k: 4
  expert_dim: 64
  shared_experts: 1
  scoring: sigmoid
  selection_bias: true
  routing_scale: 2.5
optimizer:
  lr: 0.002
