# One batch on more and more ranks of one thread. With weak_scaling, each rank gets that batch.
#   conclave sweep configs/sweeps/ranks.yaml data.train=input.txt
config: ../bench-coarse.yaml
compare: strong_scaling
threads: 1
set:
  model.vocab_size: 257
  train.steps: 40
  train.micro_batch_size: 4
grid:
  ranks: [1, 2, 4]
