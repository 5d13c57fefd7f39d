description: Attention Residuals by number of blocks, on a GPU with your text

extends: [ablations/attnres-blocks, sweep/gpu]

sweep.arms: null  # They are given again, to keep them in order.

sweep:
  arms:
    plain: {model.attn_res_num_blocks: null}
    2 blocks: {model.attn_res_num_blocks: 2}
    4 blocks: {model.attn_res_num_blocks: 4}
    8 blocks: {model.attn_res_num_blocks: 8}
    full: {model.attn_res_num_blocks: full}
