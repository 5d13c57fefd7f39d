description: Fine-tune run.init_from on the conversations in data.train, with the loss on the assistant's tokens

extends: [optim/muon, trainer/default]

run:
  init_from: ???

data:
  train: ???
  seq_len: 2048
  batch_size: 8

optim:
  lr: 1.0e-3
  warmup_fraction: 0.03

trainer:
  max_steps: 1000
  val_check_interval: 250
