description: A draft for the quick start's model, which run.init_from names, in minutes on a laptop

extends: [draft/tune, data/builtin]

run:
  threads: 1

data:
  seq_len: 128
  batch_size: 4

optim:
  lr: 1.0e-2
  momentum: 0.9

trainer:
  max_steps: 200
  val_check_interval: 200
