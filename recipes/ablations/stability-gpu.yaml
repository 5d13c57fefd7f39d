description: SiTU-GLU and the latent norm against their absence, on a GPU with your text

extends: [ablations/stability, sweep/gpu]
