# DeepSeek-V3's architecture, small enough to train on a CPU.
#   conclave train configs/families/deepseek-v3.yaml data.train=TEXT
model:
  family: deepseek_v3
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  head_dim: 48
  value_dim: 32
  kv_rank: 32
  query_rank: 64
  rope_dim: 16
  rope_interleaved: true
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
  num_groups: 4
  top_groups: 2
optimizer:
  lr: 0.002
