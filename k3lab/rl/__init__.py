"""Post-training: tasks, rollouts, budgets, the report's objective and distillation. `docs/rl.md` is the manual."""
