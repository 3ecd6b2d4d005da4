# Do more experts beat a dense layer? Every point has the same active width, and the same FLOPs.
#   conclave sweep configs/sweeps/experts.yaml data.train=input.txt
config: ../shakespeare.yaml
compare: equal_compute
seeds: [1, 2, 3]
set:
  train.micro_batch_size: 12
  train.eval_every: 250
  checkpoint.keep: 1
points:
  - {name: dense, moe.num_experts: 1, moe.top_k: 1, moe.expert_dim: 320}
  - {name: 4 experts, moe.num_experts: 4}
  - {name: 8 experts, moe.num_experts: 8}
  - {name: 32 experts, moe.num_experts: 32}
