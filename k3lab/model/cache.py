"""What the mixers remember of sequences that are fed in pieces: states of a fixed size, and rows in pages."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3lab.model.errors import ModelError
from k3lab.ops.documents import Documents

PAGE = 32  # Tokens.
FIRST_PAGES = 256  # A pool starts with these, and doubles.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Cache:
    """Each sequence has a slot, which indexes every pool of states, and a list of pages in every pool of rows.

    Pools grow as they fill. Slot 0 and page 0 belong to no sequence, so that a batch's padding has somewhere to write.
    """

    def __init__(self, max_pages: int = 2**31 - 1, max_slots: int = 2**31 - 1) -> None:
        self.max_pages, self.max_slots = max_pages, max_slots
        self.lengths = np.zeros(1, np.int64)  # By slot: the tokens seen.
        self.table = np.zeros((1, 1), np.int64)  # By slot: its pages in order, then zeros.
        self._held = np.zeros(1, np.int64)  # By slot: how many pages.
        self._users = np.zeros(1, np.int64)  # By page: the sequences that share it.
        self._spare_slots: list[int] = []
        self._spare_pages: list[int] = []
        self._states: dict[Hashable, Tensor] = {}
        self._rows: dict[Hashable, Tensor] = {}

    @property
    def capacity(self) -> tuple[int, int]:
        """Slots and pages allocated. The pools move in memory when this changes, and only then."""
        return len(self.lengths), len(self._users)

    @property
    def free_pages(self) -> int:
        return self.max_pages - (len(self._users) - 1 - len(self._spare_pages))

    def states(self, owner: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """`owner`'s pool of states, [slots, *shape]."""
        if owner not in self._states:
            self._states[owner] = torch.zeros(len(self.lengths), *shape, dtype=dtype, device=device)
        return self._states[owner]

    def rows(self, owner: Hashable, like: Tensor) -> Tensor:
        """`owner`'s pool of rows such as those of `like`, [pages, PAGE, ...]."""
        if owner not in self._rows:
            self._rows[owner] = like.new_zeros(len(self._users), PAGE, *like.shape[1:])
        return self._rows[owner]

    def open(self) -> int:
        """The slot of a new, empty sequence."""
        if not self._spare_slots:
            old = len(self.lengths)
            if old > self.max_slots:
                raise ModelError(f"the cache is full: all {self.max_slots} slots of it are in use")
            new = min(1 + self.max_slots, max(2, 2 * old - 1))
            _grow(self._states, new)
            self.lengths, self._held = np.pad(self.lengths, (0, new - old)), np.pad(self._held, (0, new - old))
            self.table = np.pad(self.table, ((0, new - old), (0, 0)))
            self._spare_slots = list(range(new - 1, old - 1, -1))
        return self._spare_slots.pop()

    def close(self, slot: int) -> None:
        pages = self.table[slot, : self._held[slot]]
        self._users[pages] -= 1
        self._spare_pages += pages[self._users[pages] == 0].tolist()
        pages[:] = self.lengths[slot] = self._held[slot] = 0
        self._spare_slots.append(slot)

    def clear(self) -> None:
        """Close every sequence, and leave the pools where they are."""
        for array in (self.lengths, self.table, self._held, self._users):
            array.fill(0)
        self._spare_slots, self._spare_pages = (list(range(size - 1, 0, -1)) for size in self.capacity)
        for pool in self._rows.values():
            pool.zero_()  # Attention gives stale rows no weight, which does not hide a NaN.

    def missing_pages(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """How many more pages each sequence needs to reach its length."""
        return np.maximum(-(-lengths // PAGE) - self._held[slots], 0)

    def reserve(self, slot: int, length: int) -> None:
        """Give a sequence the pages for `length` tokens."""
        held, wanted = int(self._held[slot]), pages_for(length)
        if wanted <= held:
            return
        if wanted - held > self.free_pages:
            raise ModelError(f"the cache is full: all {self.max_pages * PAGE} tokens of it are in use")
        if (lacking := wanted - held - len(self._spare_pages)) > 0:
            old = len(self._users)
            new = 1 + min(self.max_pages, max(FIRST_PAGES, 1 << (old + lacking - 2).bit_length()))
            _grow(self._rows, new)
            self._users = np.pad(self._users, (0, new - old))
            self._spare_pages[:0] = range(new - 1, old - 1, -1)
        if wanted > self.table.shape[1]:
            self.table = np.pad(self.table, ((0, 0), (0, 2 * wanted - self.table.shape[1])))
        pages = [self._spare_pages.pop() for _ in range(wanted - held)]
        self.table[slot, held:wanted], self._users[pages], self._held[slot] = pages, 1, wanted

    def fork(self, sources: Sequence[int]) -> list[int]:
        """A new sequence equal to each of `sources`. Full pages are shared; a partly filled one is copied."""
        targets, copied_from, copied_to = [self.open() for _ in sources], [], []
        for source, target in zip(sources, targets, strict=True):
            length = int(self.lengths[source])
            full = length // PAGE
            self.table[target, :full], self._held[target], self.lengths[target] = (
                self.table[source, :full],
                full,
                length,
            )
            self._users[self.table[source, :full]] += 1
            if length % PAGE:
                self.reserve(target, length)
                copied_from.append(int(self.table[source, full]))
                copied_to.append(int(self.table[target, full]))
        _copy(self._states, list(sources), targets)
        _copy(self._rows, copied_from, copied_to)
        return targets

    def advance(self, slots: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
        """Count `counts` more tokens in each sequence, with pages for them. Returns the lengths before."""
        past = self.lengths[slots]
        lengths = past + counts
        for index in self.missing_pages(slots, lengths).nonzero()[0]:
            self.reserve(slots[index], int(lengths[index]))
        self.lengths[slots] = lengths
        return past

    def places(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Where these tokens' rows are in a pool whose pages are laid end to end."""
        return self.table[slots, positions // PAGE] * PAGE + positions % PAGE

    def continued_by(self, documents: Documents, slots: Sequence[int] | None = None) -> "Continuation":
        """Document `i` continues the sequence in `slots[i]`; by default, the one that it continued last time."""
        if slots is None:
            count = len(self.lengths) - 1 - len(self._spare_slots)
            if count not in (0, len(documents)):
                raise ModelError(f"the cache holds {count} sequences, but this call has {len(documents)}")
            slots = range(1, count + 1) if count else [self.open() for _ in range(len(documents))]
        chosen = np.array(slots, np.int64)
        return Continuation(self, chosen, self.advance(chosen, documents.lengths.numpy()), documents)


def _grow(pools: dict[Hashable, Tensor], size: int) -> None:
    for owner, pool in pools.items():
        pools[owner] = pool.new_zeros(size, *pool.shape[1:])
        pools[owner][: len(pool)] = pool[:size]


def _copy(pools: dict[Hashable, Tensor], sources: list[int], targets: list[int]) -> None:
    if pools and sources:
        source, target = torch.tensor([sources, targets], device=next(iter(pools.values())).device)
        for pool in pools.values():
            pool.index_copy_(0, target, pool.index_select(0, source))


class History(NamedTuple):
    """Each sequence's remembered rows followed by its new ones, packed."""

    rows: Tensor
    documents: Documents
    new: Tensor  # Where the new rows are.


class Continuation:
    """The cache as one forward pass sees it: `context.cache`. An `owner` is any key, usually the module that asks.

    No gradient flows into what is remembered.
    """

    def __init__(self, cache: Cache, slots: np.ndarray, past: np.ndarray, documents: Documents) -> None:
        self.past = past  # [documents] on the host: the tokens before this pass.
        self._cache, self._slots, self._documents = cache, slots, documents
        self._lengths = documents.lengths.numpy()
        self._device_slots, self._fresh = self._send(slots), self._send(past == 0)
        self._layouts: dict[int | None, tuple[Documents, Tensor, Tensor]] = {}

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: each token's index in its whole sequence."""
        return self._send(_ranges(self.past, self._lengths))

    def load(self, owner: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """[documents, *shape]: what `owner` stored last for each sequence, and zeros for a new one."""
        states = self._cache.states(owner, shape, dtype, self._documents.device).index_select(0, self._device_slots)
        return states.masked_fill_(self._fresh.view(-1, *[1] * len(shape)), 0)

    def store(self, owner: Hashable, states: Tensor) -> None:
        pool = self._cache.states(owner, states.shape[1:], states.dtype, states.device)
        pool.index_copy_(0, self._device_slots, states.detach())

    def window(self, owner: Hashable, rows: Tensor, size: int) -> History:
        """`rows`, with the `size` rows before them in each sequence; zeros stand before its start."""
        if size not in self._layouts:
            documents, new = self._after(np.full_like(self.past, size))
            self._layouts[size] = documents, new, self._send(_ranges(documents.offsets[:-1].numpy(), size))
        documents, new, old = self._layouts[size]
        earlier = self.load(owner, (size, *rows.shape[1:]), rows.dtype)
        whole = rows.new_empty(documents.num_tokens, *rows.shape[1:])
        whole.index_copy_(0, old, earlier.flatten(0, 1)).index_copy_(0, new, rows)
        self.store(owner, whole[old.view(earlier.shape[:2]) + self._device_lengths[:, None]])
        return History(whole, documents, new)

    def extend(self, owner: Hashable, rows: Tensor) -> History:
        """`rows`, with all that `owner` has added to each sequence before."""
        if None not in self._layouts:
            totals = self.past + self._lengths
            places = self._cache.places(self._slots.repeat(totals), _ranges(np.zeros_like(totals), totals))
            self._layouts[None] = *self._after(self.past), self._send(places)
        documents, new, everywhere = self._layouts[None]
        pool = self._cache.rows(owner, rows).flatten(0, 1)
        pool.index_copy_(0, everywhere[new], rows.detach())
        return History(pool.index_select(0, everywhere).index_copy_(0, new, rows), documents, new)

    @cached_property
    def _device_lengths(self) -> Tensor:
        return self._send(self._lengths)

    def _after(self, earlier: np.ndarray) -> tuple[Documents, Tensor]:
        """The documents with `earlier` rows before each, and where their own rows then are."""
        offsets = np.pad((earlier + self._lengths).cumsum(), (1, 0))
        documents = Documents(torch.from_numpy(offsets), self._documents.device)
        return documents, self._send(_ranges(offsets[:-1] + earlier, self._lengths))

    def _send(self, table: np.ndarray) -> Tensor:
        return self._documents.to_device(torch.from_numpy(table))


def _ranges(starts: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """range(start, start + count) for each pair, end to end."""
    counts = np.broadcast_to(counts, starts.shape)
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)
