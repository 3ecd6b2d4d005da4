# Gemma 4's architecture, small enough to train on a CPU.
#   conclave train configs/families/gemma4.yaml data.train=TEXT
model:
  family: gemma4_text
  context_length: 256
  emb_dim: 144
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  num_kv_heads: 2
  head_dim: 32
  tie_embeddings: true
  embedding_multiplier: 12
  round_embedding_multiplier: true
  attention_scale: 1
  qk_norm: true
  value_norm: true
  post_norms: true
  layer_scalars: true
  logit_cap: 30
  sliding_window: 64
  full_attention_layers: [3]
  full_head_dim: 64
  full_kv_heads: 1
  full_keys_as_values: true
  full_rope_theta: 1000000
  full_rope_share: 0.25
moe:
  use_noisy_top_k: false
  activation: geglu
  num_experts: 16
  top_k: 4
  expert_dim: 64
  shared_experts: 1
  shared_dim: 192
  router_norm: true
  branch_norms: true
  expert_scales: true
optimizer:
  lr: 0.002
