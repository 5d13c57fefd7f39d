"""The `assistant` environment: an office to look after for some days, with a criterion for each event."""

from collections.abc import Mapping
from random import Random
from typing import Any

from k3lab.agents import GeneratedAgentTask
from k3lab.agents.environments.assistant.storylines import LAST_RULE, MAX_STORYLINES, RULES, SMALL_TALK, Office
from k3lab.agents.environments.assistant.workspace import DONE, NOTHING, REQUEST, Workspace
from k3lab.errors import UserError, require_positive
from k3lab.rl.tasks.base import Problem


class Assistant(GeneratedAgentTask):
    """Args:
    days: How long an episode lasts. With fewer than three, storylines lose their middle events.
    storylines: Chains of up to three events each, of finance, personnel and legal work in turn.
    """

    name = "assistant"
    words = (REQUEST, NOTHING, DONE, LAST_RULE, *SMALL_TALK, *(rule for rules in RULES.values() for rule in rules))

    def __init__(self, days: int = 5, storylines: int = 6, **harness: Any) -> None:
        self.max_turns = 8 * days + 16 * storylines  # About twice the expert's. The harness's setting replaces it.
        super().__init__(**harness)
        self.days, self.storylines = days, storylines
        require_positive(self, "days", "storylines")
        if storylines > MAX_STORYLINES:
            raise UserError(f"storylines may be {MAX_STORYLINES} at most, got {storylines}")

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        return {"seed": random.getrandbits(48), "days": self.days, "storylines": self.storylines}, 0

    def question(self, data: Mapping[str, Any]) -> Any:
        return Office(**data).arrivals

    def world(self, problem: Problem, seed: int) -> Workspace:
        return Workspace(Office(**problem.data))
