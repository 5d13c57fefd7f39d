description: The ratio of KDA to MLA layers, on a GPU with your text

extends: [ablations/kda-ratio, sweep/gpu]

sweep:
  arms:
    7 to 1: {model.layer_pattern: [kda, kda, kda, kda, kda, kda, kda, mla]}
