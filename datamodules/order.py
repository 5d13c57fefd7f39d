"""The order in which one rank reads a source's samples: a function of the seed and the pass alone."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from k3lab.datamodules.errors import DataError
from k3lab.datamodules.shards import Cursor, Record, read_shard

OPEN_SHARDS = 8
MAX_WINDOW_BYTES = 256 << 20
# Shards differ in size, so a rank needs many of them for its share to be about even.
MIN_SHARDS_PER_TEAM = 16


class Share(NamedTuple):
    """The samples of shard number `shard` whose own number is `phase` modulo `stride`."""

    shard: int
    stride: int
    phase: int


def deal(shards: int, seed: str, pass_index: int, rank: int, ranks: int) -> list[Share]:
    """One rank's part of a pass, in reading order. Over all ranks, the parts hold each sample exactly once.

    Shuffled shards are dealt to teams of ranks, and the ranks of a team take turns at a shard's samples. With
    many shards each rank is a team and reads only its own; with few, all ranks are one team.
    """
    teams = max(
        size for size in range(1, ranks + 1) if ranks % size == 0 and size <= max(1, shards // MIN_SHARDS_PER_TEAM)
    )
    (place, team), stride = divmod(rank, teams), ranks // teams
    shuffled = Random(f"{seed}/{pass_index}").sample(range(shards), shards)
    # The first turn rotates, so that no rank starves when there are fewer samples than ranks.
    return [Share(shard, stride, (place + shard + pass_index) % stride) for shard in shuffled[team::teams]]


@dataclass(frozen=True, slots=True)
class Place:
    """Enough to find a sample again: where its shuffle window starts in the shards, and its turn in the window."""

    pass_index: int = 0
    window: int = 0
    shares_opened: int = 0
    open_shares: Sequence[Sequence[int]] = ()  # of (share, offset, sample)
    taken: int = 0


@dataclass(frozen=True)
class Order:
    """Reads several shards in turn into a window of `window_size` samples, and gives those out shuffled.

    Unlike a running shuffle buffer, a window holds nothing from before its start. So a few offsets describe it,
    and resuming rereads one window.
    """

    shards: Sequence[str]
    seed: str
    window_size: int
    rank: int = 0
    ranks: int = 1

    def read_pass(self, place: Place) -> Generator[tuple[Place, Record], None, None]:
        """The rest of a pass, starting with the sample at `place`."""
        shares = deal(len(self.shards), self.seed, place.pass_index, self.rank, self.ranks)
        readers = deque(
            _Reader(self.shards, shares, share, Cursor(offset, sample)) for share, offset, sample in place.open_shares
        )
        opened = place.shares_opened
        try:
            while readers or opened < len(shares):
                window: list[Record] = []
                size = 0
                while len(window) < self.window_size and size < MAX_WINDOW_BYTES and (readers or opened < len(shares)):
                    if len(readers) < OPEN_SHARDS and opened < len(shares):
                        readers.appendleft(_Reader(self.shards, shares, opened, Cursor()))
                        opened += 1
                    if (record := readers[0].read()) is not None:
                        window.append(record)
                        size += record.size
                    if record is None or record.following is None:
                        readers.popleft().close()
                    else:
                        readers.rotate(-1)
                Random(f"{self.seed}/{place.pass_index}/{place.window}/{self.rank}").shuffle(window)
                del window[len(window) - place.taken :]
                for taken in range(place.taken, place.taken + len(window)):
                    yield (
                        Place(place.pass_index, place.window, place.shares_opened, place.open_shares, taken),
                        window.pop(),
                    )
                cursors = [(reader.index, *reader.cursor) for reader in readers]
                place = Place(place.pass_index, place.window + 1, opened, cursors)
        finally:
            for reader in readers:
                reader.close()


class _Reader:
    """One share of a shard. A download that breaks is taken up again, for as long as each try gets further."""

    def __init__(self, shards: Sequence[str], shares: Sequence[Share], index: int, cursor: Cursor) -> None:
        self.index, self.cursor = index, cursor
        self._share = shares[index]
        self._shard = shards[self._share.shard]
        self._open()

    def _open(self) -> None:
        self._opened_at = self.cursor
        self._records = read_shard(self._shard, self.cursor, self._share.stride, self._share.phase)

    def read(self) -> Record | None:
        try:
            record = next(self._records, None)
        except DataError:
            if self.cursor == self._opened_at:
                raise
            self._open()
            return self.read()
        if record is not None and record.following is not None:
            self.cursor = record.following
        return record

    def close(self) -> None:
        self._records.close()
