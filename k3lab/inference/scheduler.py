"""Which sequences hold a place in the cache: admission, preemption, and state kept for a next turn."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from k3lab.datamodules import Encoded
from k3lab.inference.generation import Generation
from k3lab.inference.prefill import Feed
from k3lab.model.cache import Cache, pages_for

REFILL_SHARE = 8  # A prefill costs several decoding steps, so a full engine waits until 1/8 of its seats are free.


@dataclass(eq=False)
class Request(Feed):
    """Generations that share everything up to their next token."""

    members: list[Generation] = field(default_factory=list)
    after: Generation | None = None  # The previous turn, whose state may have been kept.


class Scheduler:
    """First come, first served; but a sequence that has run before goes to the front."""

    def __init__(self, cache: Cache, max_sequences: int, prefill_tokens: int, chunked: bool) -> None:
        self.cache, self.max_sequences = cache, max_sequences
        self.running: dict[Generation, int] = {}  # To its slot, oldest first.
        self.waiting: dict[Generation, Request] = {}
        self._prefill_tokens, self._chunked = prefill_tokens, chunked
        self._queue: deque[Request] = deque()
        self._admitted: list[Request] = []  # Between steps at most one, which is partly fed.
        self._kept: dict[Generation | None, int] = {}  # To its slot, oldest first.

    def add(self, sequence: Encoded, members: list[Generation], after: Generation | None = None) -> None:
        for start in range(0, len(members), self.max_sequences):
            request = Request(sequence, members=members[start : start + self.max_sequences], after=after)
            self.waiting |= dict.fromkeys(request.members, request)
            (self._queue.appendleft if after in self._kept else self._queue.append)(request)

    def remove(self, generation: Generation) -> None:
        """It has finished, or is cancelled."""
        if request := self.waiting.pop(generation, None):
            request.members.remove(generation)
            if not request.members and request in self._admitted:
                self._admitted.remove(request)
                self.cache.close(request.slot)
        elif generation.keep and generation.finish_reason != "cancelled":
            self._kept[generation] = self.running.pop(generation)
            if len(self._kept) > self.cache.max_slots - self.max_sequences:
                self._evict()
        else:
            self.cache.close(self.running.pop(generation))

    def reset(self) -> None:
        """Empty the cache. Whatever is unfinished waits to be fed again."""
        while self._admitted or self.running:
            self._requeue_youngest()
        self._kept.clear()
        self.cache.clear()

    def plan_decode(self) -> np.ndarray:
        """The slots of the running sequences, once each has room for one more token."""
        while True:
            slots = np.fromiter(self.running.values(), np.int64, len(self.running))
            if self._make_room(self.cache.missing_pages(slots, self.cache.lengths[slots] + 1).sum()):
                return slots
            self.cache.close(self._requeue_youngest())

    def plan_prefill(self) -> list[tuple[Request, int]]:
        """Requests, and how many of their tokens to feed in this step."""
        seats = self.max_sequences - len(self.running)
        if not self._admitted and seats < min(len(self.waiting), self.max_sequences // REFILL_SHARE):
            return []
        pieces: list[tuple[Request, int]] = []
        budget = self._prefill_tokens
        while budget > 0 and (len(pieces) < len(self._admitted) or self._admit(seats)):
            request = self._admitted[len(pieces)]
            pieces.append((request, min(request.left, budget) if self._chunked else request.left))
            budget, seats = budget - request.left, seats - len(request.members)
        return pieces

    def start(self) -> None:
        """The members of the requests that are now fed begin to run, as far as there are pages to tell them apart."""
        sources: list[int] = []
        forks: list[Generation] = []
        for request in [request for request in self._admitted if not request.left]:
            first, *others = request.members
            for member in others:
                if self._make_room(len(forks) + 1):
                    sources.append(request.slot)
                    forks.append(member)
                else:
                    self._requeue(member)
            self._admitted.remove(request)
            self._run(first, request.slot)
        for member in forks:
            self._run(member, 0)  # Should the copy fail, `reset` finds them here.
        self.running.update(zip(forks, self.cache.fork(sources), strict=True))

    def _run(self, generation: Generation, slot: int) -> None:
        del self.waiting[generation]
        self.running[generation] = slot

    def _admit(self, seats: int) -> bool:
        while self._queue and not self._queue[0].members:
            self._queue.popleft()
        if not self._queue or len(self._queue[0].members) > seats:
            return False
        request = self._queue[0]
        kept = self._kept.get(request.after)
        fed = 0 if kept is None else int(self.cache.lengths[kept])
        pages = pages_for(len(request.sequence.ids)) - pages_for(fed)
        # A spare page for each sequence, so that admitting one does not at once preempt another.
        others = self.max_sequences - seats
        if not self._make_room(pages + others + len(request.members), spared=request.after) and others:
            return False
        request.slot = self.cache.open() if kept is None else self._kept.pop(request.after)
        request.fed, request.after = fed, None
        self._admitted.append(self._queue.popleft())
        self.cache.reserve(request.slot, len(request.sequence.ids))
        return True

    def _make_room(self, pages: int, spared: Generation | None = None) -> bool:
        while self.cache.free_pages < pages and len(self._kept) > (spared in self._kept):
            self._evict(spared)
        return self.cache.free_pages >= pages

    def _evict(self, spared: Generation | None = None) -> None:
        oldest = next(generation for generation in self._kept if generation is not spared)
        self.cache.close(self._kept.pop(oldest))

    def _requeue_youngest(self) -> int:
        """Returns the slot that it had."""
        if self._admitted:
            request = self._admitted.pop()
            self._queue.appendleft(request)
            request.features = None
            return request.slot
        generation, slot = self.running.popitem()
        self._requeue(generation)
        return slot

    def _requeue(self, generation: Generation) -> None:
        self.waiting[generation] = Request(generation.sequence, members=[generation])
        self._queue.appendleft(self.waiting[generation])
