description: On-policy distillation of experts into one model; add your tasks, and rl.teachers

extends: [trainer/rl]

data:
  batch_size: 96

rl:
  group_size: 1  # No group mean is needed, so every trajectory can have a prompt of its own.
  finish_share: 0.9
  teachers: ???
