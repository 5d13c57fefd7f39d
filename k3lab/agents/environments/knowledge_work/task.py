"""The `knowledge-work` environment: a revenue report, or for the smallest models one customer's address."""

from random import Random
from typing import Any, Literal

from k3lab.agents import GeneratedAgentTask, World
from k3lab.agents.actions import Script
from k3lab.agents.environments.knowledge_work import address
from k3lab.agents.environments.knowledge_work.accounts import CUSTOMERS
from k3lab.agents.environments.knowledge_work.address import Address
from k3lab.agents.environments.knowledge_work.revenue import Revenue
from k3lab.agents.sandboxes import SandboxSpec
from k3lab.errors import UserError
from k3lab.rl.tasks.base import Problem
from k3lab.rl.tasks.generated import check_range

MAX_ORDERS = 100_000


class KnowledgeWork(GeneratedAgentTask):
    """Args:
    request: What is asked for.
    orders: The fewest and the most rows in the table of orders, for `revenue`.
    haste: The share of demonstrations that do not read the memo, for `address`.
    """

    name = "knowledge-work"
    max_turns = 16
    sandbox_spec = SandboxSpec()

    def __init__(
        self,
        request: Literal["revenue", "address"] = "revenue",
        orders: tuple[int, int] = (100, 400),
        haste: float = 0.0,
        **harness: Any,
    ) -> None:
        super().__init__(**harness)
        check_range("orders", orders, CUSTOMERS, MAX_ORDERS)
        if request not in ("revenue", "address"):
            raise UserError(f"request must be revenue or address, got {request!r}")
        if not 0 <= haste <= (request == "address"):
            raise UserError(f"haste must lie between 0 and 1, and be 0 unless request is address, got {haste}")
        self.request, self.orders, self.haste = request, orders, haste
        self.words = address.WORDS if request == "address" else ()

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        if self.request == "address":
            return address.draw_address(random), 0
        orders = random.randint(*self.orders)
        return {"seed": random.getrandbits(48), "orders": orders}, orders

    def world(self, problem: Problem, seed: int) -> World:
        return Address(**problem.data) if self.request == "address" else Revenue(**problem.data)

    def demonstration(self, world: World, random: Random) -> Script:
        return world.hasty() if isinstance(world, Address) and random.random() < self.haste else world.expert()
