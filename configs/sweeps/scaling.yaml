# How does the loss fall with size and data? Each size trains once, and its shorter points are
# cool-downs that branch from that run.
#   conclave sweep configs/sweeps/scaling.yaml data.train=input.txt
#   conclave fit runs/scaling --flops 1e13
config: ../shakespeare.yaml
set:
  model.num_layers: 3
  train.micro_batch_size: 12
  train.log_every: 20
  train.eval_every: 0
  optimizer.schedule: wsd
  optimizer.lr: 2.0e-3
  optimizer.min_lr: 0
  checkpoint.keep: 1
points:
  - {name: width 96, model.emb_dim: 96, moe.expert_dim: 120}
  - {name: width 64, model.emb_dim: 64, moe.expert_dim: 80}
  - {name: width 48, model.emb_dim: 48, moe.expert_dim: 60}
  - {name: width 32, model.emb_dim: 32, moe.expert_dim: 40}
grid:
  train.steps: [500, 1000, 2000, 4000]
