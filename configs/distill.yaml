# Trains a student on a teacher's distribution. Both must have the same tokenizer:
#   conclave launch --ranks 2 FILE train.init_from=SMALL distill.teacher=LARGE data.train=chats.jsonl
# The same command resumes a run that was stopped. A key that is null follows the model and the data,
# and the log's summary shows what was chosen. docs/post-training.md has more.

output: null                # the run's folder; by default runs/NAME, for a file NAME.yaml
lora:
  rank: 0                   # every weight is trained; 16 trains adapters
data:
  train: null               # conversations or plain text
  packing: true
  validation_fraction: 0.02
distill:
  teacher: null             # a Hub name, a Hugging Face folder or a run
  teacher_format: auto      # q8_0 or q4_k holds it in fewer bits
  on_policy: false          # true trains on the student's own answers to the rows' prompts
  divergence: reverse       # forward has the student cover all that the teacher might write
train:
  objective: distill
  init_from: null           # the student
  epochs: 1
  batch_size: 4             # sequences in a step, over all ranks
  micro_batch_size: auto
  log_every: 1
  eval_every: 100
optimizer:
  lr: null                  # 2e-5, or 2e-4 with LoRA
