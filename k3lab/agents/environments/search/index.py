"""BM25 over passages, by SQLite's full-text index."""

import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PASSAGE_WORDS = 300
MAX_TERMS = 64
TITLE_WEIGHT = 4.0


class Passage(NamedTuple):
    title: str
    text: str


class Index:
    """Any thread may search it."""

    def __init__(self, documents: Iterable[Passage]) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute("CREATE VIRTUAL TABLE passages USING fts5(title, text, tokenize='porter unicode61')")
        rows = (passage for document in documents for passage in _cut(document))
        self._database.executemany("INSERT INTO passages VALUES (?, ?)", rows)

    def search(self, query: str, count: int) -> list[Passage]:
        """The best matches of any of its words. Quoting them leaves a query no syntax to get wrong."""
        terms = list(dict.fromkeys(re.findall(r"[^\W_]+", query.lower())))[:MAX_TERMS]
        if not terms:
            return []
        with self._lock:
            rows = self._database.execute(
                "SELECT title, text FROM passages WHERE passages MATCH ? ORDER BY bm25(passages, ?), rowid LIMIT ?",
                (" OR ".join(f'"{term}"' for term in terms), TITLE_WEIGHT, count),
            )
            return [Passage(*row) for row in rows]

    def __del__(self) -> None:
        self._database.close()


def _cut(document: Passage) -> Iterator[Passage]:
    """Into equal parts, so that a result fits in a context."""
    words = document.text.split()
    parts = -(-len(words) // PASSAGE_WORDS)
    for part in range(parts):
        yield Passage(document.title, " ".join(words[part * len(words) // parts : (part + 1) * len(words) // parts]))
