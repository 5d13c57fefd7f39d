# Trains on worked examples of the needle and key-value tasks, and tests up to four times the training length.
callbacks:
  recall: k3lab.callbacks.Recall

sweep:
  recall_share: 0.25
  also: [recall/*]
