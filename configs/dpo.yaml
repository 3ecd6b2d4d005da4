# Teaches a model to prefer one answer to another, by DPO with LoRA:
#   conclave launch --ranks 2 FILE train.init_from=runs/finetune data.train=pairs.jsonl
# The same command resumes a run that was stopped. A key that is null follows the model and the data,
# and the log's summary shows what was chosen. docs/post-training.md has more.

output: null                # the run's folder; by default runs/NAME, for a file NAME.yaml
lora:
  rank: 16                  # 0 trains every weight
data:
  train: null               # rows such as {"prompt": ..., "chosen": ..., "rejected": ...}
  packing: false
  validation_fraction: 0.02
dpo:
  beta: 0.1                 # a larger one keeps the model closer to its start
train:
  objective: dpo
  init_from: null           # a Hub name, a Hugging Face folder or an earlier run
  epochs: 1
  batch_size: 8             # pairs in a step, over all ranks
  micro_batch_size: auto
  log_every: 1
  eval_every: 100
optimizer:
  lr: null                  # 1e-5 with LoRA, and 1e-6 without
