description: Questions that take several searches, in invented lands or on your corpus

extends: [trainer/agent]

tasks:
  search: {class_path: k3lab.agents.environments.Search}
