# Reinforcement learning with a checkable reward, by GRPO with LoRA:
#   conclave launch --ranks 2 FILE train.init_from=MODEL data.train=questions.jsonl grpo.reward=number
# The same command resumes a run that was stopped. A key that is null follows the model and the data,
# and the log's summary shows what was chosen. docs/post-training.md has more.

output: null                # the run's folder; by default runs/NAME, for a file NAME.yaml
lora:
  rank: 16                  # 0 trains every weight
data:
  train: null               # rows such as {"question": "...", "answer": "42"}
  packing: true             # short completions share a micro-batch
  validation_fraction: 0.02 # these rows are answered and scored at each validation
grpo:
  reward: exact             # or number, pattern:REGEX or command:PROGRAM; a list is summed
  samples: 8                # completions of each prompt
  max_tokens: 512
  temperature: 1
  kl_weight: 0              # above 0, the model is held close to its start
train:
  objective: grpo
  init_from: null           # a Hub name, a Hugging Face folder or an earlier run
  epochs: 1
  batch_size: 8             # prompts in a step, over all ranks
  micro_batch_size: auto
  log_every: 1
  eval_every: 25
optimizer:
  lr: null                  # 1e-5 with LoRA, and 1e-6 without
