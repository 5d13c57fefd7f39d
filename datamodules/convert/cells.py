"""Splits delimited text into cells.

The standard `csv` module lets one stray quote swallow the rows after it, and drops the quotes of `"Stop" sign`.
Caption files are full of both, so here a quote counts only where it encloses a whole cell.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from k3lab.datamodules.convert.media import looks_like_media

_MAX_CELL_LINES = 100_000


class Line(NamedTuple):
    number: int
    cells: list[str]  # stripped, without the empty ones at the end
    text: str
    unclosed: bool  # it opens a quote that never closes


def split_cells(lines: Iterable[str], delimiter: str) -> Iterator[Line]:
    """Rows that are not blank. A quoted cell may span lines."""
    splitter = _Splitter(delimiter)
    source = enumerate(lines, 1)
    read_ahead: deque[tuple[int, str]] = deque()

    def following() -> tuple[int, str] | None:
        return read_ahead.popleft() if read_ahead else next(source, None)

    while first := following():
        number, text = first
        cells, unclosed = splitter.split(text)
        if unclosed:
            taken: list[tuple[int, str]] = []
            names_picture = any(map(looks_like_media, cells))
            while unclosed and len(taken) < _MAX_CELL_LINES and (more := following()):
                taken.append(more)
                if names_picture and splitter.is_picture_row(more[1]):
                    break
                if '"' in more[1].replace('""', ""):
                    whole = text + "".join(line for _, line in taken)
                    joined, still_open = splitter.split(whole)
                    if joined and not still_open:
                        text, cells, unclosed = whole, joined, False
                    elif not joined:
                        break
            if unclosed:
                read_ahead.extendleft(reversed(taken))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Line(number, cells, text, unclosed)


class _Splitter:
    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        mark = re.escape(delimiter)
        pad = "" if delimiter == " " else " *"
        opens = rf'{pad}"(?=(?:[^"]++|"")*+\Z)'
        doubled = rf'{pad}"(?P<doubled>(?:[^"]++|"")*+)"{pad}'  # "a ""b"" c"
        escaped = rf'(?!{opens}){pad}"(?P<escaped>(?:[^"\\]++|\\.)*+)"{pad}'  # "a \"b\" c"
        bare = rf"(?P<open>{opens})?(?P<bare>[^{mark}\n]*+)"
        self._cell = re.compile(rf"(?:{doubled}|{escaped}|{bare})(?P<end>{mark}|\Z)")

    def split(self, text: str) -> tuple[list[str], bool]:
        """The cells, and whether a quote is still open. No cells if the text is several lines that are not one row."""
        text = text.removesuffix("\n")
        if '"' not in text:
            return [cell.strip() for cell in text.split(self._delimiter)], False
        cells, position, unclosed = [], 0, False
        while cell := self._cell.match(text, position):
            if cell["doubled"] is not None:
                cells.append(cell["doubled"].replace('""', '"').strip())
            elif cell["escaped"] is not None:
                cells.append(cell["escaped"].replace('\\"', '"').strip())
            else:
                cells.append(((cell["open"] or "") + cell["bare"]).strip())
                unclosed |= cell["open"] is not None
            if not cell["end"]:
                return cells, unclosed
            position = cell.end()
        rest = text[position:].lstrip(" ")
        still_open = unclosed or (rest.startswith('"') and '"' not in rest[1:].replace('""', ""))
        return ([*cells, rest], True) if still_open else ([], False)

    def is_picture_row(self, text: str) -> bool:
        cells = text.split(self._delimiter)
        return len(cells) > 1 and any(looks_like_media(cell.strip().strip('"')) for cell in cells)
