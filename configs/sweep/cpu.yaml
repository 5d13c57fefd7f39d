# What the CPU-sized sweeps share: a text-only nano K3 on the built-in prose, for under a minute a trial.
extends: [model/nano, optim/muon]

model:
  vision_config: null

data:
  train: builtin:prose/train
  val: builtin:prose/val
  seq_len: 128
  batch_size: 4

optim:
  lr: 5.0e-3
  warmup_fraction: 0.05

trainer:
  max_steps: 240
  val_check_interval: 60
  log_every_n_steps: 10

run:
  checkpoint_every: 1000000  # Only at the end, on a signal, and by run.checkpoint_minutes.
  keep_checkpoints: 1

loggers:
  tensorboard: null

sweep:
  seeds: 3
  max_passes: 4
