# For a laptop: half a million parameters, with every part of K3.
model:
  vocab_size: 1024
  hidden_size: 64
  num_hidden_layers: 4
  attn_res_num_blocks: 2
  linear_attn_config: {num_heads: 2, head_dim: 32}

  num_attention_heads: 2
  q_lora_rank: 32
  kv_lora_rank: 32
  qk_nope_head_dim: 32
  qk_rope_head_dim: 16
  v_head_dim: 32

  intermediate_size: 128
  num_experts: 8
  num_experts_per_token: 2
  num_shared_experts: 2
  routed_expert_hidden_size: 32
  moe_intermediate_size: 32

  vision_config:
    vt_num_hidden_layers: 2
    vt_hidden_size: 64
    vt_intermediate_size: 128
    vt_num_attention_heads: 2
    qkv_hidden_size: 64
    init_pos_emb_height: 6
    init_pos_emb_width: 6
