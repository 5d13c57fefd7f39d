description: The tiny K3 learns to caption photographs, mixed with text, in minutes on one GPU

extends: [model/tiny, optim/muon, trainer/default]

# Point data.train.photos.shards, data.train.text.shards and the two under data.val at your shards.
data:
  train:
    photos:
      shards: ???
      weight: 0.7
    text:
      shards: ???
      weight: 0.3
  val:
    photos:
      shards: ???
    text:
      shards: ???
  seq_len: 2048
  batch_size: 8
  num_workers: 12
  max_image_patches: 256

model:
  num_nextn_predict_layers: 1

run:
  cuda_graphs: true

optim:
  lr: 2.0e-3

trainer:
  max_steps: 400
  val_check_interval: 100
