# A small Qwen3-style model for "tiny Shakespeare" (input.txt in karpathy/char-rnn), as bytes.
#   mpirun -n 2 conclave train configs/shakespeare.yaml data.train=input.txt
model:
  context_length: 64
  emb_dim: 128
  num_layers: 4
  num_heads: 4
  dropout: 0
  positions: rope
  qk_norm: true
moe:
  num_experts: 8
  top_k: 2
  expert_dim: 160
  activation: swiglu
  use_noisy_top_k: false
train:
  steps: 2000
  batch_size: 12
  micro_batch_size: 6
  log_every: 100
  eval_every: 500
optimizer:
  lr: 1.0e-3
  min_lr: 1.0e-4
  warmup_steps: 100
  beta1: 0.9
  beta2: 0.99
