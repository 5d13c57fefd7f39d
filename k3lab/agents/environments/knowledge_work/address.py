"""One row of a table, and a memo that may outdate it. Each step copies a word that the step before showed."""

from random import Random
from typing import Any

from k3lab.agents import World
from k3lab.agents.actions import Answer, Read, Run, Script, Write
from k3lab.agents.environments.answers import matches
from k3lab.agents.environments.grading import delivered
from k3lab.agents.environments.knowledge_work.accounts import table

CUSTOMERS = [f"C{number}" for number in range(100, 116)]
CITIES = ["Accra", "Bern", "Cairo", "Delhi", "Kyoto", "Lima", "Oslo", "Perth", "Quito", "Riga"]
TABLE, MEMO, DELIVERY = "customers.csv", "memo.md", "city.txt"
REQUEST = f"{MEMO} is newer than {TABLE}. Write in {DELIVERY} nothing but the present city of "
MOVED, NOT_MOVED = " has moved to ", " has decided against a move to "
DONE = "It is written."
MOVE_CHANCE = 0.75
WORDS = [*CUSTOMERS, *CITIES, TABLE, MEMO, DELIVERY, REQUEST, MOVED, NOT_MOVED, DONE]


def draw_address(random: Random) -> dict[str, Any]:
    listed, proposed = random.sample(CITIES, 2)
    moved = random.random() < MOVE_CHANCE
    return {"customer": random.choice(CUSTOMERS), "listed": listed, "proposed": proposed, "moved": moved}


class Address(World):
    def __init__(self, customer: str, listed: str, proposed: str, moved: bool) -> None:
        super().__init__()
        self.customer, self.listed, self.proposed, self.moved = customer, listed, proposed, moved

    def files(self) -> dict[str, str]:
        random = Random(self.customer + self.listed + self.proposed)
        cities = {customer: random.choice(CITIES) for customer in CUSTOMERS} | {self.customer: self.listed}
        memo = f"{self.customer}{MOVED if self.moved else NOT_MOVED}{self.proposed}\n"
        return {TABLE: table(("customer", "city"), cities.items()), MEMO: memo}

    def begin(self) -> str:
        return REQUEST + self.customer

    def grade(self, answer: str) -> float:
        return float(matches(delivered(self.sandbox, DELIVERY), [self.proposed if self.moved else self.listed]))

    def expert(self) -> Script:
        return self._solve(reads_memo=True)

    def hasty(self) -> Script:
        return self._solve(reads_memo=False)

    def _solve(self, reads_memo: bool) -> Script:
        row = yield Run(f"grep {self.customer} {TABLE}")
        city = row.strip().partition(",")[2]
        if reads_memo:
            memo = yield Read(MEMO)
            city = memo.partition(MOVED)[2].strip() or city
        yield Write(DELIVERY, f"{city}\n")
        yield Answer(DONE)
