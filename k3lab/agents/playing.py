"""Play a script in a world, as its tests do."""

from collections.abc import Callable
from typing import Any, NamedTuple

from k3lab.agents.actions import Answer, Script
from k3lab.agents.scripted import Scripted
from k3lab.agents.task import AgentTask
from k3lab.agents.world import World
from k3lab.rl.recording import Recording
from k3lab.rl.tasks.base import Context, Problem


class Played(NamedTuple):
    reward: float
    turns: int
    contexts: list[Context]


def play(
    task: AgentTask,
    problem: Problem,
    script: Callable[[Any], Script] | None = None,
    scaffold: str | None = None,
    seed: int = 0,
) -> Played:
    """`script` takes the world, and is its expert by default. Without a `scaffold`, the seed draws one."""
    episode = task.environment(problem, seed, task.scaffold(scaffold) if scaffold else None)
    recording = Recording(episode)
    reward = recording.play(Scripted(episode, script(episode.world) if script else episode.world.expert()))
    return Played(reward, recording.turns, recording.contexts)


def idle(world: World) -> Script:
    while True:
        yield Answer()
