description: A nano K3 learns to name coloured icons, in minutes on a laptop

extends: [model/nano, data/builtin, optim/muon, trainer/default]

data:
  seq_len: 128
  batch_size: 6

optim:
  lr: 5.0e-3
  final_lr_fraction: 0.02

trainer:
  max_steps: 1200
  val_check_interval: 400

callbacks:
  sample_captions:
    init_args: {num_samples: 192, max_new_tokens: 12}
