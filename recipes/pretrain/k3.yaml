description: Kimi K3 itself, 2.8T parameters, to inspect; its learning rate, batch and length are unpublished

extends: [model/k3, optim/muon, trainer/default]

data:
  train: ???
  seq_len: 8192
  batch_size: 1

optim:
  lr: 2.0e-4

trainer:
  max_steps: 100000
