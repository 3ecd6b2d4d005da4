# Does Muon beat AdamW, when each has its best learning rate?
#   conclave sweep configs/sweeps/muon.yaml data.train=input.txt
config: ../shakespeare.yaml
seeds: [1, 2]
set:
  model.emb_dim: 64
  model.num_layers: 3
  moe.expert_dim: 80
  train.steps: 600
  train.batch_size: 24
  train.micro_batch_size: 24
  train.log_every: 20
  train.eval_every: 200
  optimizer.warmup_steps: 50
  optimizer.min_lr: null
  checkpoint.keep: 1
grid:
  optimizer.name: [adamw, muon]
  optimizer.lr: [2.0e-3, 4.0e-3, 8.0e-3, 1.6e-2]
