description: The scaling ladder of K3 against a K2-style baseline, on a GPU with your text

extends: [ablations/scaling-ladder, sweep/gpu]

data:
  batch_size: 16

sweep.sizes: null  # They are given again, to keep them in order.

sweep:
  arms:
    K2-style:
      model: {num_experts: 16}
  sizes:
    xxs:
      model: {hidden_size: 128, routed_expert_hidden_size: 64, moe_intermediate_size: 64, intermediate_size: 512}
      model.num_hidden_layers: 4
      model.num_attention_heads: 2
      model.linear_attn_config.num_heads: 2
      trainer: {max_steps: 240, val_check_interval: 60}
    xs:
      model: {hidden_size: 192, routed_expert_hidden_size: 96, moe_intermediate_size: 96, intermediate_size: 768}
      model.num_hidden_layers: 4
      model.num_attention_heads: 3
      model.linear_attn_config.num_heads: 3
      trainer: {max_steps: 360, val_check_interval: 90}
    s:
      model.num_hidden_layers: 4
      trainer: {max_steps: 480, val_check_interval: 120}
    m:
      trainer: {max_steps: 800, val_check_interval: 200}
    l:
      model: {hidden_size: 384, routed_expert_hidden_size: 192, moe_intermediate_size: 192, intermediate_size: 1536}
      model.num_attention_heads: 6
      model.linear_attn_config.num_heads: 6
      trainer: {max_steps: 1400, val_check_interval: 350}
