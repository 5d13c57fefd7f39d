# Extended after a CPU-sized sweep, this makes it a text-only tiny K3 on 13M tokens of your text.
extends: [model/tiny]

model:
  vision_config: null

data:
  train: ???
  val: ???
  seq_len: 1024
  batch_size: 32

optim:
  lr: 3.0e-3

trainer:
  max_steps: 400
  val_check_interval: 100
  log_every_n_steps: 10

run:
  cuda_graphs: true
