# Do recurrent layers beat full attention? Every point spends the same FLOPs.
#   conclave sweep configs/sweeps/hybrid.yaml data.train=input.txt
config: ../shakespeare.yaml
compare: equal_compute
seeds: [1, 2]
set:
  model.context_length: 256
  train.steps: 600
  train.batch_size: 6
  train.eval_every: 200
  optimizer.lr: 2.0e-3
  optimizer.min_lr: null
  checkpoint.keep: 1
points:
  - {name: attention}
  - {name: DeltaNet and attention, model.delta_layers: [0, 1, 2]}
  - {name: Mamba-2 and attention, model.mamba_layers: [0, 1, 2], model.recurrent_conv_bias: true}
