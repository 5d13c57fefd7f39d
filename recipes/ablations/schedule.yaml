description: Cosine against WSD, each with its own best learning rate and batch size

extends: [sweep/cpu]

sweep:
  arms:
    cosine: {optim.schedule: cosine}
    WSD: {optim.schedule: wsd}
  tune:
    optim.lr: [2.5e-3, 5.0e-3, 1.0e-2]
    data.batch_size: [2, 4, 8]
  also: [train/lr]
