# The language model of benchmarks/peers.py, plus a vision tower. Speed is measured on this shape.
model:
  vocab_size: 32768
  hidden_size: 1024
  num_hidden_layers: 16
  attn_res_num_blocks: 8
  linear_attn_config: {num_heads: 8, head_dim: 128}

  num_attention_heads: 8
  q_lora_rank: 384
  kv_lora_rank: 256
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128

  intermediate_size: 4096
  num_experts: 128
  num_experts_per_token: 8
  num_shared_experts: 2
  routed_expert_hidden_size: 512
  moe_intermediate_size: 384

  vision_config:
    vt_num_hidden_layers: 8
    vt_hidden_size: 384
    vt_intermediate_size: 1536
    vt_num_attention_heads: 6
    qkv_hidden_size: 384
    init_pos_emb_height: 32
    init_pos_emb_width: 32
