"""What every reader yields: rows of named fields, and word of what it left out or assumed."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # such as "captions.csv line 7"
    fields: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Note:
    """A choice that the converter made and the user should be able to see."""

    text: str
