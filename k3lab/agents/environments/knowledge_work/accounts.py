"""A firm's orders and customers, a policy on revenue, and the memos that amend it."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from random import Random
from typing import NamedTuple

GROUPS = {"region": ("north", "south", "east", "west"), "sector": ("retail", "energy", "health", "transport")}
STATUSES = ("paid", "paid", "paid", "invoiced", "cancelled")
RATES = {"EUR": (102, 119), "GBP": (121, 139)}  # in cents, the lowest and the highest
CUSTOMERS = 12
YEAR = 2025


class Order(NamedTuple):
    order: int
    date: str
    customer: str
    quantity: int
    unit_price: str
    currency: str
    status: str


class Accounts:
    """The seed decides everything. The memos correct a rate, move a customer, and propose what is not in force."""

    def __init__(self, seed: int, orders: int) -> None:
        random = Random(seed)
        self.by, self.quarter = random.choice(list(GROUPS)), random.randint(1, 4)
        self.customers: dict[str, dict[str, str]] = {f"C{100 + number}": {} for number in range(CUSTOMERS)}
        for column, groups in GROUPS.items():
            for customer, group in zip(self.customers.values(), _dealt(random, groups, CUSTOMERS), strict=True):
                customer[column] = group
        self.bulk, self.discount = random.choice((10, 15, 20)), random.choice((5, 8, 10, 12))
        self.corrected = random.choice(list(RATES))
        self.rates = {"USD": "1.00"} | {name: f"{random.randint(*cents) / 100:.2f}" for name, cents in RATES.items()}
        self.old_rate = f"{float(self.rates[self.corrected]) + random.choice((-0.04, 0.03, 0.05)):.2f}"
        self.moved = random.choice(list(self.customers))
        self.moved_to = random.choice(
            [group for group in GROUPS[self.by] if group != self.customers[self.moved][self.by]]
        )
        self.orders = [self._order(random, number) for number in range(orders)]
        self._memo_order = random.sample(range(3), 3)

    def _order(self, random: Random, number: int) -> Order:
        """Each customer's first order counts, so that no group is empty and each memo matters."""
        date = f"{YEAR}-{random.randint(1, 12):02}-{random.randint(1, 28):02}"
        price = f"{random.randint(100, 9999) / 100:.2f}"
        currency, status = random.choice(list(self.rates)), random.choice(STATUSES)
        order = Order(
            5000 + number, date, random.choice(list(self.customers)), random.randint(1, 30), price, currency, status
        )
        if number >= CUSTOMERS:
            return order
        date = f"{YEAR}-{3 * self.quarter - random.randrange(3):02}{date[-3:]}"
        return order._replace(date=date, customer=list(self.customers)[number], currency=self.corrected, status="paid")

    def files(self) -> dict[str, str]:
        rates = self.rates | {self.corrected: self.old_rate}
        memos = [
            f"Approved. The policy misstates a rate: one {self.corrected} is {self.rates[self.corrected]} USD.",
            f"Approved. Customer {self.moved} belongs to the {self.by} {self.moved_to}, for all of its orders. "
            "The table of customers has not been updated.",
            f"Draft, not approved. Sales proposes to raise the bulk discount to {self.discount + 5}%.",
        ]
        customers = [(name, *columns.values()) for name, columns in self.customers.items()]
        return {
            "orders.csv": table(Order._fields, sorted(self.orders, key=lambda order: order.date)),
            "customers.csv": table(("customer", *GROUPS), customers),
            "docs/policy.md": "# Revenue\n\nAn order's revenue is its quantity times its unit price, in USD. Cancelled "
            f"orders have none. An order of {self.bulk} units or more gets a bulk discount of {self.discount}%.\n\n"
            f"One EUR is {rates['EUR']} USD, and one GBP is {rates['GBP']} USD. Only totals are rounded.\n\n"
            "Approved memos take precedence over this policy and over the tables.\n",
        } | {f"docs/memo-{number}.md": f"{memos[index]}\n" for number, index in enumerate(self._memo_order, 1)}

    def revenue(self) -> dict[str, Fraction]:
        totals: dict[str, Fraction] = defaultdict(Fraction)
        for order in self.orders:
            if order.status != "cancelled" and (int(order.date[5:7]) + 2) // 3 == self.quarter:
                group = self.moved_to if order.customer == self.moved else self.customers[order.customer][self.by]
                share = Fraction(100 - self.discount * (order.quantity >= self.bulk), 100)
                totals[group] += (
                    order.quantity * Fraction(order.unit_price) * Fraction(self.rates[order.currency]) * share
                )
        return totals


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def _dealt(random: Random, groups: Sequence[str], count: int) -> list[str]:
    return random.sample(groups, count, counts=[count // len(groups)] * len(groups))
