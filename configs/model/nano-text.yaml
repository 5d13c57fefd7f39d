# model/nano without its vision tower.
extends: [model/nano]

model:
  vision_config: null
