# The default model: 158,604,800 parameters, 83,107,328 of them active per token.
# Every value here is the default, except that text would otherwise shrink the vocabulary to 257.
#   mpirun -n 2 conclave train configs/default.yaml data.train=PATH
model:
  vocab_size: 50257
  context_length: 256
  emb_dim: 512
  num_layers: 6
  num_heads: 8
  dropout: 0.1
moe:
  num_experts: 8
  top_k: 2
  use_noisy_top_k: true
  activation: gelu
train:
  steps: 1000
  batch_size: 32
  micro_batch_size: 4
