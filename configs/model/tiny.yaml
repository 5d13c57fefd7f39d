# For minutes on one GPU.
model:
  vocab_size: 8192
  hidden_size: 256
  num_hidden_layers: 8
  attn_res_num_blocks: 4
  linear_attn_config: {num_heads: 4, head_dim: 64}

  num_attention_heads: 4
  q_lora_rank: 128
  kv_lora_rank: 64
  qk_nope_head_dim: 64
  qk_rope_head_dim: 32
  v_head_dim: 64

  intermediate_size: 1024
  num_experts: 32
  num_experts_per_token: 4
  num_shared_experts: 2
  routed_expert_hidden_size: 128
  moe_intermediate_size: 128

  vision_config:
    vt_num_hidden_layers: 4
    vt_hidden_size: 192
    vt_intermediate_size: 768
    vt_num_attention_heads: 3
    qkv_hidden_size: 192
    init_pos_emb_height: 16
    init_pos_emb_width: 16
