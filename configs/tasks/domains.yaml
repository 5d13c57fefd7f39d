# The three domains: general (arithmetic, and counting in pictures), agent (lookup) and coding.
extends: [tasks/arithmetic]

tasks:
  counting: {class_path: k3lab.rl.tasks.Counting}
  lookup: {class_path: k3lab.rl.tasks.Lookup}
  coding: {class_path: k3lab.rl.tasks.Coding}
