description: A cold start, an expert for each effort, and one student that thinks as long as it is asked, on a laptop

extends: [tasks/arithmetic]

data:
  seq_len: 128

rollouts:
  problems: 512
  val_problems: 500
  max_tokens: 40

stages:
  cold_start:
    extends: sft/quickstart
  max_expert:
    extends: rl/expert
    run.init_from: ${stage:cold_start}
    rollouts.efforts: [max]
    rl.tau: 2.0
    trainer.max_steps: 60
  high_expert:
    extends: rl/expert
    run.init_from: ${stage:cold_start}
    rollouts.efforts: [high]
    rl.tau: 0.85
    trainer.max_steps: 60
  low_expert:
    extends: rl/expert
    run.init_from: ${stage:cold_start}
    rollouts.efforts: [low]
    rl.tau: 0.5
    trainer.max_steps: 60
  student:
    extends: distill/student
    run.init_from: ${stage:cold_start}
    rl.teachers:
      low: {model: "${stage:low_expert}", effort: low}
      high: {model: "${stage:high_expert}", effort: high}
      max: {model: "${stage:max_expert}", effort: max}
    trainer.max_steps: 100
