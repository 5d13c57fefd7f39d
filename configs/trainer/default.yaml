# Every callback. Remove one with callbacks.NAME=null.
trainer:
  log_every_n_steps: 20

callbacks:
  throughput: {class_path: k3lab.callbacks.Throughput}
  expert_load: {class_path: k3lab.callbacks.ExpertLoad}
  depth_attention: {class_path: k3lab.callbacks.DepthAttention}
  health: {class_path: k3lab.callbacks.Health}
  sample_captions: {class_path: k3lab.callbacks.SampleCaptions}
  shuffled_images: {class_path: k3lab.callbacks.ShuffledImages}
