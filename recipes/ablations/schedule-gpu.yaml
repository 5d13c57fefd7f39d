description: Cosine against WSD, each tuned, on a GPU with your text

extends: [ablations/schedule, sweep/gpu]

sweep:
  tune:
    optim.lr: [1.5e-3, 3.0e-3, 6.0e-3]
    data.batch_size: [8, 16, 32]
