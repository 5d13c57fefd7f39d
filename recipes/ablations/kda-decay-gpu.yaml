description: KDA's bounded decay against softplus, on a GPU with your text

extends: [ablations/kda-decay, sweep/gpu]
