description: Quantile Balancing against the sign step and none, on a GPU with your text

extends: [ablations/balancing, sweep/gpu]

model:
  num_experts: 128
