# Fine-tunes a published model on conversations. Without lora.rank, every weight is trained, and the
# learning rate should be about a tenth of this one.
#   conclave train configs/finetune.yaml train.init_from=OWNER/NAME data.train=chats.jsonl lora.rank=16
model:
  context_length: 1024
  dropout: 0
moe:
  # A pretrained router is already balanced, and a narrow data set should not be spread evenly.
  balance_loss: none
  bias_rate: 0
data:
  packing: true
  validation_fraction: 0.02
train:
  epochs: 1
  batch_size: 4
  micro_batch_size: 1
  log_every: 1
  eval_every: 100
optimizer:
  lr: 0.0002
  warmup_steps: 3
  weight_decay: 0
