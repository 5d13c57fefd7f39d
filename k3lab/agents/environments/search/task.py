"""The `search` environment: a tool that searches an index, and a short answer."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

from k3lab.agents import ToolError, World, tool
from k3lab.agents.actions import Answer, Call, Script
from k3lab.agents.environments.answers import matches, normalised
from k3lab.agents.environments.recorded import RecordedTask
from k3lab.agents.environments.records import Record, read_records, text_field
from k3lab.agents.environments.search import gazetteer
from k3lab.agents.environments.search.index import Index, Passage
from k3lab.datamodules.errors import DataError
from k3lab.errors import UserError, require_positive
from k3lab.rl.tasks.base import Problem, digest
from k3lab.rl.tasks.generated import check_range

NOTHING = "Nothing was found."
PAGES = 5
FEW_NAMES = 32  # Up to so many of a kind, each name is a token of the cold start.


class Search(RecordedTask):
    """Args:
    corpus: JSON Lines of `text` and optionally `title`. Without it, each problem has an invented land of its own.
    train: JSON Lines of `question` and `answers`, on the corpus.
    test: Likewise. Without it, an eighth of `train` is held out.
    results: Passages on a page of results.
    hops: The fewest and the most searches that an invented question takes.
    names: How many people an invented land has, and as many companies, cities, rivers and lakes.
    haste: The share of an invented land's demonstrations that stop early and guess.
    """

    name = "search"
    max_turns = 10

    def __init__(
        self,
        corpus: Path | None = None,
        train: Path | None = None,
        test: Path | None = None,
        results: int = 3,
        hops: tuple[int, int] = (2, 4),
        names: int = 500,
        haste: float = 0.0,
        **harness: Any,
    ) -> None:
        super().__init__(**harness)
        self.results, self.hops, self.names, self.haste = results, hops, names, haste
        require_positive(self, "results")
        check_range("hops", hops, 1, len(gazetteer.LINKS))
        if not 2 <= names <= gazetteer.MAX_NAMES:
            raise UserError(f"names must lie between 2 and {gazetteer.MAX_NAMES}, got {names}")
        if not 0 <= haste <= (corpus is None):
            raise UserError(f"haste must lie between 0 and 1, and be 0 with a corpus, got {haste}")
        if bool(corpus) != bool(train or test):
            raise UserError("a `corpus` and questions on it, in `train` or `test`, go together")
        self.index: Index | None = None
        if corpus:
            passages = read_records(corpus, _passage)
            self.index = Index(passages)
            self.read(train, test, _question)
            self.version += digest(passages)
        else:
            self.words = [NOTHING, *gazetteer.phrases(hops[1], names if names <= FEW_NAMES else 0)]

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        hops = random.randint(*self.hops)
        chain = gazetteer.draw_chain(random, hops, self.names)
        return {"request": gazetteer.question(chain), "answers": chain[-1:], "chain": chain}, hops

    def world(self, problem: Problem, seed: int) -> "Library":
        if self.index:
            return Corpus(problem.data, self.results, self.index)
        return InventedLand(problem.data, self.results, self.names)

    def demonstration(self, world: World, random: Random) -> Script:
        return (
            world.hasty(random) if isinstance(world, InventedLand) and random.random() < self.haste else world.expert()
        )


class Library(World):
    index: Index

    def __init__(self, data: Mapping[str, Any], results: int) -> None:
        super().__init__()
        self.data, self.results = data, results

    def begin(self) -> str:
        return self.data["request"]

    @tool
    def search(self, query: str, page: int = 1) -> str:
        """The passages that best match the query's words, best first. Later pages have the next best."""
        if not 1 <= page <= PAGES:
            raise ToolError(f"page must lie between 1 and {PAGES}")
        found = self.index.search(query, page * self.results)[(page - 1) * self.results :]
        return "\n\n".join(f"{title}: {text}" if title else text for title, text in found) or NOTHING

    def grade(self, answer: str) -> float:
        return float(matches(answer, self.data["answers"]))


class Corpus(Library):
    def __init__(self, data: Mapping[str, Any], results: int, index: Index) -> None:
        super().__init__(data, results)
        self.index = index

    def begin(self) -> str:
        return f"{self.data['request']}\nSearch, then reply with the answer alone, in as few words as will do."

    def expert(self) -> Script:
        """It knows the answer when it reads it, and gives none that it has not read. So its score is the recall."""
        for page in range(1, PAGES + 1):
            text = yield Call("search", {"query": self.data["request"]} | ({"page": page} if page > 1 else {}))
            read = f" {normalised(text)} "
            if seen := [answer for answer in self.data["answers"] if f" {normalised(answer)} " in read]:
                yield Answer(seen[0])
                return
        yield Answer(NOTHING)


class InventedLand(Library):
    def __init__(self, data: Mapping[str, Any], results: int, names: int) -> None:
        super().__init__(data, results)
        self.chain, self.names = data["chain"], names

    @cached_property
    def index(self) -> Index:  # type: ignore[override]
        return Index(gazetteer.corpus(self.chain, self.names))

    def expert(self) -> Script:
        return self._follow(len(self.chain) - 1)

    def hasty(self, random: Random) -> Script:
        """It guesses in place of the last search."""
        hops = len(self.chain) - 1
        return self._follow(hops - 1, guess=random.choice(gazetteer.names_of(hops, self.names)))

    def _follow(self, hops: int, guess: str | None = None) -> Script:
        name = self.chain[0]
        for link in gazetteer.LINKS[:hops]:
            text = yield Call("search", {"query": name})
            name = re.findall(rf"\b{name}{link.stated}(\w+)", text)[0]
        yield Answer(guess or name)


def _passage(record: Record) -> Passage:
    return Passage(text_field(record, "title") if record.get("title") else "", text_field(record, "text"))


def _question(record: Record) -> dict[str, Any]:
    answers = record.get("answers", record.get("answer"))
    answers = [answers] if isinstance(answers, str) else answers
    if not isinstance(answers, list) or not all(isinstance(text, str) for text in answers):
        raise DataError(f"it needs 'answers', a list of texts, or 'answer', a text, and has {answers!r:.100}")
    if not (answers := [text for text in answers if normalised(text)]):
        raise DataError("it has no answer with a word in it")
    return {"request": text_field(record, "question"), "answers": answers}
