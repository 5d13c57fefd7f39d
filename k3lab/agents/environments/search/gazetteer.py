"""An invented land for each problem, so that no answer can be learnt by heart, and each hop needs a search."""

from collections.abc import Iterator, Sequence
from itertools import product
from random import Random
from typing import NamedTuple

from k3lab.agents.environments.search.index import Passage


class Link(NamedTuple):
    """From each name of one kind to a name of the next."""

    asked: str
    stated: str


SUFFIXES = ("", "corp", "ville", "brook", "mere")  # of people, companies, cities, rivers and lakes
LINKS = (
    Link("the employer of ", " works for "),
    Link("the home city of ", " is based in "),
    Link("the river of ", " lies on the river "),
    Link("the mouth of ", " flows into "),
)
OPENING, CLOSING = "What is ", "? Reply with the name alone."

_STEMS = ["".join(letters).title() for letters in product("bdfgklmnprstvz", "aeiou", "dklmnrt", "ao")]
Random("names").shuffle(_STEMS)
MAX_NAMES = len(_STEMS)


def names_of(kind: int, count: int) -> list[str]:
    return [stem + SUFFIXES[kind] for stem in _STEMS[:count]]


def draw_chain(random: Random, hops: int, names: int) -> list[str]:
    """A person, and where each link leads."""
    return [random.choice(names_of(kind, names)) for kind in range(hops + 1)]


def question(chain: Sequence[str]) -> str:
    return OPENING + "".join(link.asked for link in reversed(LINKS[: len(chain) - 1])) + chain[0] + CLOSING


def corpus(chain: Sequence[str], names: int) -> Iterator[Passage]:
    """A passage on every name. Those of the chain lead along it, and the others anywhere."""
    random = Random(" ".join(chain))
    for kind, link in enumerate(LINKS[: len(chain) - 1]):
        targets = names_of(kind + 1, names)
        for name in names_of(kind, names):
            target = chain[kind + 1] if name == chain[kind] else random.choice(targets)
            yield Passage(name, f"{name}{link.stated}{target}.")


def phrases(hops: int, names: int) -> list[str]:
    """All that questions and passages are made of."""
    fixed = [OPENING, CLOSING, *(phrase for link in LINKS[:hops] for phrase in link)]
    return [*fixed, *(name for kind in range(hops + 1) for name in names_of(kind, names))]
