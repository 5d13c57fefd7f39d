description: Expert sparsity from 4 to K3's 56, on a GPU with your text

extends: [ablations/expert-sparsity, sweep/gpu]

model:
  num_experts_per_token: 2
  moe_intermediate_size: 256
  num_shared_experts: 1
