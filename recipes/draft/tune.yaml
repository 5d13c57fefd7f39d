description: Tune the MTP layer of run.init_from into a draft for speculation, on data like what it will write

extends: [optim/muon]

run:
  init_from: ???

# A model that was trained without an MTP layer gets a new one.
model:
  num_nextn_predict_layers: 1
  mtp_fusion: true

draft:
  steps: 7

data:
  train: ???
  seq_len: 2048
  batch_size: 8

optim:
  lr: 3.0e-3
  warmup_fraction: 0.03

trainer:
  max_steps: 1000
  val_check_interval: 250
