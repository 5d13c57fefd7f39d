"""Holds checked samples on disk until all are known, then hands them out split and shuffled."""

import hashlib
import marshal
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3lab.datamodules.convert.drafts import Draft
from k3lab.datamodules.convert.media import read_media

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE samples (id INTEGER PRIMARY KEY, place INTEGER, identity INTEGER, held_out INTEGER);
    CREATE TABLE contents (id INTEGER PRIMARY KEY, files BLOB);
    CREATE TABLE identities (identity INTEGER PRIMARY KEY, family INTEGER);
    CREATE INDEX by_family ON identities (family);
    CREATE TABLE validation (family INTEGER PRIMARY KEY);
    CREATE TABLE named (path BLOB PRIMARY KEY) WITHOUT ROWID;
"""
_WITH_FAMILY = "samples JOIN identities USING (identity)"


class Spool:
    """Samples that share a picture, directly or through others, are one family, and a family is never divided."""

    def __init__(self, path: Path, seed: int) -> None:
        self._db = sqlite3.connect(path)
        self._db.executescript(_SCHEMA)
        self._seed = f"{seed}:".encode()
        self.samples = 0

    def close(self) -> None:
        self._db.close()

    def add(self, draft: Draft) -> None:
        identities = [self._shuffled(digest) for digest in draft.identities]
        self._db.executemany("INSERT OR IGNORE INTO identities VALUES (?1, ?1)", [(x,) for x in identities])
        if len(identities) > 1:
            families = {self._one("SELECT family FROM identities WHERE identity = ?", x) for x in identities}
            first, *others = sorted(families)
            self._db.executemany("UPDATE identities SET family = ? WHERE family = ?", [(first, x) for x in others])
        place = self._shuffled(str(self.samples).encode())
        self._db.execute(
            "INSERT INTO samples VALUES (?, ?, ?, ?)", (self.samples, place, identities[0], draft.held_out)
        )
        self._db.execute("INSERT INTO contents VALUES (?, ?)", (self.samples, marshal.dumps(draft.files)))
        self.samples += 1

    def mark_named(self, path: Path) -> None:
        self._db.execute("INSERT OR IGNORE INTO named VALUES (?)", (os.fsencode(path),))

    def is_named(self, path: Path) -> bool:
        return bool(self._one("SELECT count(*) FROM named WHERE path = ?", os.fsencode(path)))

    def hold_out_declared(self) -> bool:
        """Follow the source's own split, if it has both sides."""
        if not 0 < self._one("SELECT count(*) FROM samples WHERE held_out") < self.samples:
            return False
        self._db.execute(f"INSERT INTO validation SELECT DISTINCT family FROM {_WITH_FAMILY} WHERE held_out")
        return True

    def hold_out(self, wanted: float) -> None:
        """Take whole families, up to `wanted` samples or a little more. Neither side is left empty by rounding."""
        sizes = f"SELECT family, count(*) AS size FROM {_WITH_FAMILY} GROUP BY family"
        taken = 0
        for family, size in self._db.execute(f"{sizes} ORDER BY family"):
            if taken >= wanted:
                break
            if taken + size <= 1.1 * wanted + 0.5 and (taken + size < self.samples or wanted == self.samples):
                self._db.execute("INSERT INTO validation VALUES (?)", (family,))
                taken += size
        if wanted and not taken:
            smallest = f"SELECT family FROM ({sizes}) WHERE size < ? ORDER BY size, family LIMIT 1"
            self._db.execute(f"INSERT INTO validation {smallest}", (self.samples,))

    def read(self, validation: bool) -> Iterator[dict[str, bytes]]:
        side = f"SELECT id FROM {_WITH_FAMILY} WHERE (family IN validation) = ? ORDER BY place, id"
        for (number,) in self._db.execute(side, (validation,)):
            files = marshal.loads(self._one("SELECT files FROM contents WHERE id = ?", number))
            yield {name: read_media(Path(data)) if isinstance(data, str) else data for name, data in files.items()}

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()[0]

    def _shuffled(self, data: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(self._seed + data, digest_size=8).digest(), signed=True)
