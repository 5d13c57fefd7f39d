# Multi-step arithmetic, with traces in three lengths.
tasks:
  arithmetic: {class_path: k3lab.rl.tasks.Arithmetic}
