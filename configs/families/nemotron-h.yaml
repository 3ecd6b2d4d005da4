# Nemotron 3's architecture, small enough to train on a CPU.
#   conclave train configs/families/nemotron-h.yaml data.train=TEXT
model:
  family: nemotron_h
  context_length: 256
  emb_dim: 128
  num_layers: 6
  num_heads: 4
  dropout: 0
  positions: none
  num_kv_heads: 2
  norm_eps: 1.0e-5
  mixer_only_layers: [0, 2, 4]
  feed_forward_only_layers: [1, 3, 5]
  mamba_layers: [0, 4]
  recurrent_heads: 8
  recurrent_key_heads: 2
  recurrent_conv_bias: true
moe:
  use_noisy_top_k: false
  activation: relu_squared
  num_experts: 16
  top_k: 4
  expert_dim: 96
  shared_experts: 1
  shared_dim: 192
  scoring: sigmoid
  selection_bias: true
  routing_scale: 2.5
optimizer:
  lr: 0.002
