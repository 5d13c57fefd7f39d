"""What the mixers remember of sequences that are fed in pieces."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from k3lab.ops.documents import Documents


class History(NamedTuple):
    """Each sequence's remembered rows followed by its new ones, packed."""

    rows: Tensor
    documents: Documents
    new: Tensor  # Where the new rows are.


class Cache:
    """Document `i` of every call continues sequence `i`."""

    def __init__(self) -> None:
        self.states: dict[Hashable, Tensor] = {}  # By KDA layer: [sequences, heads, key, value].
        self._rows: dict[Hashable, list[Tensor]] = {}

    def extend(self, owner: Hashable, rows: Tensor, documents: Documents, keep: int | None = None) -> History:
        """Put what `owner` has seen of each sequence before `rows`, and remember the last `keep` (or all) of it."""
        pieces = rows.split(documents.lengths.tolist())
        past = self._rows.get(owner, [rows[:0]] * len(pieces))
        whole = [torch.cat(pair) for pair in zip(past, pieces, strict=True)]
        self._rows[owner] = whole if keep is None else [seen[max(0, len(seen) - keep) :].clone() for seen in whole]

        extended = Documents.from_lengths([len(seen) for seen in whole], documents.device)
        shift = (extended.offsets[1:] - documents.offsets[1:]).repeat_interleave(documents.lengths)
        return History(torch.cat(whole), extended, documents.to_device(torch.arange(len(rows)) + shift))

    def select(self, sequences: list[int]) -> None:
        """Keep only these sequences, in this order."""
        self.states = {owner: state[sequences] for owner, state in self.states.items()}
        self._rows = {owner: [rows[index] for index in sequences] for owner, rows in self._rows.items()}
