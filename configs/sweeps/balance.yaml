# The ways to keep 16 experts evenly loaded.
#   conclave sweep configs/sweeps/balance.yaml data.train=input.txt
config: ../shakespeare.yaml
seeds: [1, 2, 3]
set:
  moe.num_experts: 16
  train.steps: 1000
  train.eval_every: 125
  checkpoint.keep: 1
points:
  - {name: none, moe.balance_loss: none}
  - {name: switch}
  - {name: switch with the previous step's counts, moe.balance_counts: previous_step}
  - {name: switch with capacity 1.25, moe.capacity_factor: 1.25}
  - {name: importance and load, moe.balance_loss: importance_load, moe.use_noisy_top_k: true}
  - {name: sigmoid with a bias, moe.scoring: sigmoid, moe.selection_bias: true}
