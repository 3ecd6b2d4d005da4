# GLM-4.7-Flash's architecture, small enough to train on a CPU.
#   conclave train configs/families/glm4-moe-lite.yaml data.train=TEXT
model:
  family: glm4_moe_lite
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  head_dim: 32
  kv_rank: 32
  query_rank: 48
  rope_dim: 8
  rope_interleaved: true
  dense_layers: [0]
  dense_dim: 320
moe:
  use_noisy_top_k: false
  activation: swiglu
  num_experts: 16
  top_k: 4
  expert_dim: 64
  shared_experts: 1
  scoring: sigmoid
  selection_bias: true
  routing_scale: 1.8
optimizer:
  lr: 0.002
