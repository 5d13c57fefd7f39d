"""Short answers, compared as SQuAD does: without regard to case, punctuation, articles or spacing."""

import re
from collections.abc import Iterable


def normalised(text: str) -> str:
    words = re.sub(r"[^\w\s]", "", text.casefold()).split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))


def matches(answer: str, accepted: Iterable[str]) -> bool:
    """The whole answer, so that a list of guesses earns nothing."""
    return bool(normalised(answer)) and normalised(answer) in map(normalised, accepted)
