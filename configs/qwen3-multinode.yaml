# The shape of Qwen3-30B-A3B, for 4 hosts of 8 GPUs with 80 GB each. Each host is one expert group,
# so tokens stay within it and only gradients and weights cross between hosts.
#   mpirun -n 32 --map-by ppr:8:node --bind-to none --hostfile hosts \
#     conclave train configs/qwen3-multinode.yaml data.train=/shared/tokens output=/shared/run
model:
  vocab_size: 151936
  context_length: 4096
  emb_dim: 2048
  num_layers: 48
  num_heads: 32
  num_kv_heads: 4
  head_dim: 128
  dropout: 0
  positions: rope
  rope_theta: 1000000
  qk_norm: true
moe:
  num_experts: 128
  top_k: 8
  expert_dim: 768
  activation: swiglu
  use_noisy_top_k: false
  balance_weight: 0.001
  z_loss_weight: 0.001
data:
  validation_fraction: 0.0001
train:
  steps: 100000
  batch_size: 1024
  micro_batch_size: 2
  precision: bf16
  recompute: true
  eval_every: 1000
optimizer:
  lr: 3.0e-4
  schedule: wsd
  warmup_steps: 2000
parallel:
  expert: 8
  device: cuda
checkpoint:
  every: 1000
