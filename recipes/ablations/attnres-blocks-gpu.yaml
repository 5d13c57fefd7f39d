description: Attention Residuals by number of blocks, on a GPU with your text

extends: [ablations/attnres-blocks, sweep/gpu]
