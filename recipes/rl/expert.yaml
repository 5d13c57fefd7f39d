description: RL for one effort, from the cold start in run.init_from; add your tasks, and rl.tau for the budget rule

extends: [trainer/rl]

rollouts:
  efforts: [max]

rl:
  group_size: 8
  finish_share: 0.9
  tau: 2.0
