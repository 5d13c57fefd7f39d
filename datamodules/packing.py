"""Fits documents into rows."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from k3lab.datamodules.documents import Document

Row = list[Document]

_SIZE_CLASSES = 8
_SHORTEST_CUT = 1 / 16  # of a row: a shorter scrap of text has too little context to be worth its gap


def row_length(row: Row) -> int:
    return sum(map(len, row))


def pack(documents: Sequence[Document], seq_len: int) -> list[Row]:
    """Best fit, larger documents first. Each must fit a row.

    Once there are as many rows as the tokens need, prose that fits in no gap is cut to fill the widest.
    Captions and conversations are never cut here.
    """
    needed = -(-row_length(list(documents)) // seq_len)
    rows: list[Row] = []
    gaps: list[tuple[int, int]] = []  # (free tokens, row), in rising order
    # Only coarsely by size: an exact sort would fill each row with pictures of one shape.
    for document in sorted(documents, key=lambda document: -(len(document) * _SIZE_CLASSES // seq_len)):
        while (best := bisect_left(gaps, (len(document), 0))) == len(gaps):
            if len(rows) >= needed and document.is_prose and gaps[-1][0] >= max(2, seq_len * _SHORTEST_CUT):
                free, row = gaps.pop()
                gaps.insert(0, (0, row))
                rows[row].append(document.piece(0, free))
                document = document.piece(free - 1, len(document))
            else:
                gaps.append((seq_len, len(rows)))
                rows.append([])
        free, row = gaps.pop(best)
        rows[row].append(document)
        insort(gaps, (free - len(document), row))
    return rows
