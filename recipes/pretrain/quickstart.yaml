description: A nano K3 learns to name coloured icons, in minutes on a laptop

extends: [model/nano, data/builtin, optim/muon, trainer/default]

# Operations this small gain little from more threads, and threads that wait for a busy core are many times slower.
run:
  threads: 1

data:
  seq_len: 128
  batch_size: 6

data.train.icons.weight: 9

optim:
  lr: 5.0e-3
  momentum: 0.9
  schedule: wsd
  decay_fraction: 0.5
  final_lr_fraction: 0.02

trainer:
  max_steps: 700
  val_check_interval: 175

callbacks:
  sample_captions:
    init_args: {num_samples: 192, max_new_tokens: 12}
