"""The generative reward model: a group's answers meet in pairs before a judge who writes a rubric."""

from k3lab.rl.judge.config import JudgeConfig
from k3lab.rl.judge.tournament import Candidate, Standings, Tournament

__all__ = ["Candidate", "JudgeConfig", "Standings", "Tournament"]
