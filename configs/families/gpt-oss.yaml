# gpt-oss's architecture, small enough to train on a CPU.
#   conclave train configs/families/gpt-oss.yaml data.train=TEXT
model:
  family: gpt_oss
  context_length: 256
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  qkv_bias: true
  output_bias: true
  attention_sinks: true
  sliding_window: 64
  full_attention_layers: [1, 3]
  rope_theta: 150000
  norm_eps: 1.0e-5
moe:
  activation: clamped_swiglu
  use_noisy_top_k: false
  num_experts: 16
  top_k: 4
  expert_dim: 128
  router_bias: true
  expert_bias: true
optimizer:
  lr: 0.002
