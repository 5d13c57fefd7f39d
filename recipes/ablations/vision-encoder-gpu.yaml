description: Vision from scratch against a pretrained timm encoder, on a GPU with your captioned pictures

extends: [ablations/vision-encoder, sweep/gpu]

model:
  vision_config:
    vt_num_hidden_layers: 6
    vt_hidden_size: 384
    vt_intermediate_size: 1536
    vt_num_attention_heads: 6
    qkv_hidden_size: 384
    init_pos_emb_height: 16
    init_pos_emb_width: 16

data:
  batch_size: 8
  num_workers: 4
  max_image_patches: 256
