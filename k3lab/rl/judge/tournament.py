"""A round robin in both orders of presentation, with the σ rule on length."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from k3lab.datamodules.samples import Media, Message
from k3lab.rl.judge.config import JudgeConfig
from k3lab.rl.judge.judges import build_judge
from k3lab.rl.judge.rubric import Comparison, MalformedVerdict

log = logging.getLogger(__name__)

REPORTS_PER_KIND = 3


class Candidate(NamedTuple):
    text: str  # What a reader would see: no thinking.
    length: int  # In tokens.
    cut_off: bool = False  # It never came to an answer.


class Standings(NamedTuple):
    rewards: list[float | None]  # Each candidate's share of wins; None if none of its comparisons was decided.
    counts: Counter[str]  # Of "comparisons", and of those that were "cut_off", "too_long", "malformed" or "failed".


class Tournament:
    def __init__(self, config: JudgeConfig) -> None:
        self.config, self.judge = config, build_judge(config)
        self._reports: Counter[str] = Counter()

    def play(
        self, request: Sequence[Message], candidates: Sequence[Candidate], reference_length: float | None = None
    ) -> Standings:
        """`reference_length` is ℓ₀. A comparison without a valid verdict counts for neither side.

        A candidate that was cut off is not judged and wins nothing, even against another.
        """
        limit = self.config.sigma * reference_length if self.config.sigma and reference_length else float("inf")
        too_long = [candidate.length > limit for candidate in candidates]
        pairs = list(permutations(range(len(candidates)), 2))
        whole = {(a, b) for a, b in pairs if not (candidates[a].cut_off or candidates[b].cut_off)}
        judged = [(a, b) for a, b in pairs if (a, b) in whole and not (too_long[a] or too_long[b])]
        # The judge sees two texts once in each order, however often the group repeats them.
        texts = {(a, b): (candidates[a].text, candidates[b].text) for a, b in judged}
        verdicts = self._verdicts(request, [*dict.fromkeys(pair for pair in texts.values() if pair[0] != pair[1])])

        counts = Counter(comparisons=len(pairs), too_long=len(whole) - len(texts), malformed=0, failed=0)
        counts["cut_off"] = len(pairs) - len(whole)
        scores: list[list[float]] = [[] for _ in candidates]
        for a, b in pairs:
            score = verdicts.get(texts[a, b], 0.5) if (a, b) in texts else (1 + too_long[b] - too_long[a]) / 2
            if (a, b) not in whole:
                scores[a].append(float(not candidates[a].cut_off))
                scores[b].append(float(not candidates[b].cut_off))
            elif isinstance(score, str):
                counts[score] += 1
            else:
                scores[a].append(score)
                scores[b].append(1 - score)
        return Standings([fmean(own) if own else None for own in scores], counts)

    def _verdicts(self, request: Sequence[Message], pairs: list[tuple[str, str]]) -> dict[tuple[str, str], float | str]:
        """For each pair, the first text's score, or the kind of fault."""
        if not pairs:
            return {}
        text = "\n".join(f"{m.role}: {part}" for m in request for part in m.content if isinstance(part, str))
        images = [part for m in request for part in m.content if isinstance(part, Media) and not part.is_video]
        comparisons = [Comparison(text, a, b, images, self.config.guidance) for a, b in pairs]
        return dict(zip(pairs, map(self._read, comparisons, self.judge(comparisons)), strict=True))

    def _read(self, comparison: Comparison, reply: str | Exception) -> float | str:
        if isinstance(reply, Exception):
            return self._report("failed", f"The judge gave no verdict: {reply}")
        try:
            return comparison.score(reply)
        except MalformedVerdict as error:
            return self._report("malformed", f"A verdict is left out, since {error}: {reply[-300:]!r}")

    def _report(self, kind: str, message: str) -> str:
        self._reports[kind] += 1
        if self._reports[kind] <= REPORTS_PER_KIND:
            log.warning("%s", message)
        return kind
