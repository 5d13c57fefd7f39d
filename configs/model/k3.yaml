# Kimi K3 as released, with the MTP layer that it was pretrained with.
model:
  vocab_size: 163840
  hidden_size: 7168
  num_hidden_layers: 93
  final_layer: mla
  attn_res_num_blocks: 8
  linear_attn_config: {num_heads: 96, head_dim: 128}

  num_attention_heads: 96
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128

  intermediate_size: 33792
  num_experts: 896
  num_experts_per_token: 16
  num_shared_experts: 2
  routed_expert_hidden_size: 3584
  moe_intermediate_size: 3072

  num_nextn_predict_layers: 1

  vision_config:
    vt_num_hidden_layers: 27
    vt_hidden_size: 1024
    vt_intermediate_size: 4096
    vt_num_attention_heads: 12
    qkv_hidden_size: 1536
    init_pos_emb_height: 64
    init_pos_emb_width: 64
