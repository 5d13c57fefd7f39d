"""CSV and TSV as people save them: any separator, with a title, a header, or neither."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from k3lab.datamodules.convert.cells import Line, split_cells
from k3lab.datamodules.convert.columns import MEDIA_NAMES, plain, text_rank
from k3lab.datamodules.convert.media import looks_like_media
from k3lab.datamodules.convert.options import PackOptions
from k3lab.datamodules.convert.rows import Note, Row
from k3lab.datamodules.convert.text import TextFile
from k3lab.datamodules.errors import DataError
from k3lab.datamodules.skipped import Skip

_DELIMITERS = ",\t;|"
_HEAD_LINES = 200
_HEAD_LINE_CHARACTERS = 1 << 16
_MAX_TITLE_ROWS = 20


class Table:
    """A file's separator and header, as its first lines show them."""

    def __init__(self, file: TextFile, options: PackOptions) -> None:
        self.file = file
        self._chosen = [plain(name) for name in (options.image_column, options.text_column) if name]
        lines = list(islice(file.lines(_HEAD_LINE_CHARACTERS), _HEAD_LINES))
        declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None  # Excel's convention
        delimiters = options.delimiter or (declared[1] if declared else _DELIMITERS)
        self._first_line = 2 if declared else 1
        heads = {delimiter: list(split_cells(lines, delimiter))[self._first_line - 1 :] for delimiter in delimiters}
        self.delimiter = max(heads, key=lambda delimiter: self._fit(heads[delimiter]))
        self._head = heads[self.delimiter]
        starts = [words[0] for line in lines if len(words := line.split(maxsplit=1)) == 2]
        is_spaced = 2 * sum(map(looks_like_media, starts)) > len(starts)  # cat.jpg A cat on a mat
        if len(heads) > 1 and is_spaced and not any(map(_names_picture, self._head)):
            self.delimiter, self._head = " ", list(split_cells(lines, " "))
        self._header = self._find_header(self._head)

    @property
    def lists_pictures(self) -> bool:
        rows = [line for line in self._head if self._header is None or line.number > self._header.number]
        return bool(rows) and 2 * sum(map(_names_picture, rows)) >= len(rows)

    def rows(self) -> Iterator[Row | Skip | Note]:
        path, header = self.file.path, self._header
        if not self._head:
            return
        if header is None and not any(map(_names_picture, self._head)) and not self._chosen:
            raise DataError(
                f"{path}: cannot tell its columns from its first row, {self._head[0].cells[:10]!r:.200}. Choose them "
                "with --text-column and --image-column, by name or (with no header) by number; --delimiter sets "
                "the separator"
            )
        names = self._names()
        title = list(takewhile(self._is_title, self._head))
        if title:
            yield Note(f"{path}: the table starts after line {title[-1].number}, under {title[0].cells[0][:60]!r}")
        before = header.number if header else title[-1].number if title else self._first_line - 1
        for line in split_cells(self.file.lines(), self.delimiter):
            if line.number > before:
                yield self._row(line, names)

    def _is_title(self, line: Line) -> bool:
        if self._header is not None:
            return line.number < self._header.number
        return self.lists_pictures and len(line.cells) == 1 and not looks_like_media(line.cells[0])

    def _row(self, line: Line, names: list[str]) -> Row | Skip:
        where, cells = f"{self.file.path} line {line.number}", line.cells
        if self._header and sum(a == b != "" for a, b in zip(cells, self._header.cells, strict=False)) >= 2:
            return Skip(where, "it repeats the header")
        if line.unclosed and self.delimiter != "\t":  # most tab-separated files do not quote at all
            return Skip(where, "it opens a quote that is never closed")
        if len(cells) > len(names):
            reads_on = self.delimiter == " " or (_is_wordy(cells[len(names) - 1]) and _is_wordy(cells[-1]))
            ends_in_text = text_rank(names[-1]) is not None or (reads_on and (not self._header or len(names) == 2))
            start = line.text.split(self.delimiter, len(names) - 1)
            if self.delimiter == "\t" or not ends_in_text or start[-1].lstrip().startswith('"'):
                return Skip(
                    where, f"it has {len(cells)} cells for {len(names)} columns; text with a separator needs quotes"
                )
            if [cell.strip().strip('"') for cell in start[:-1]] != cells[: len(names) - 1]:
                return Skip(where, f"it has {len(cells)} cells for {len(names)} columns")
            cells = [*cells[: len(names) - 1], start[-1].strip()]
        return Row(where, dict(zip(names, [*cells, *[""] * len(names)], strict=False)))

    def _names(self) -> list[str]:
        if self._header is None:
            return [str(number) for number in range(1, self._width_without_header() + 1)]
        names: list[str] = []
        for number, cell in enumerate(self._header.cells, 1):
            names.append(f"{cell} {number}".strip() if not cell or cell in names else cell)
        return names

    def _width_without_header(self) -> int:
        rows = [line.cells for line in self._head if _names_picture(line)]
        if rows and self.delimiter == " ":
            return 2
        # Separators inside unquoted captions make some rows look wider than the table is.
        if self.delimiter != "\t" and (ending_in_text := [cells for cells in rows if _is_wordy(cells[-1])]):
            return min(map(len, ending_in_text))
        return max(map(len, rows), default=_usual_width(self._head))

    def _fit(self, head: Sequence[Line]) -> tuple[int, int, int]:
        """How well a separator explains the first rows."""
        header = self._find_header(head)
        even = sum(len(line.cells) == _usual_width(head) > 1 for line in head[:_MAX_TITLE_ROWS])
        return self._known(header) if header else 0, sum(map(_names_picture, head)), even

    def _find_header(self, head: Sequence[Line]) -> Line | None:
        first_picture = next((index for index, line in enumerate(head) if _names_picture(line)), None)
        width = _usual_width(head[first_picture:])
        above = [line for line in head[:first_picture][:_MAX_TITLE_ROWS] if _filled(line) >= min(2, width)]
        best = max(above or head[:1], key=self._known, default=None)
        if best and self._known(best) and not _names_picture(best) and (above or first_picture is None):
            return best
        # Names in another language still show by their place, just above the first picture.
        return above[-1] if above and first_picture is not None and len(above[-1].cells) >= width else None

    def _known(self, line: Line) -> int:
        names = {*MEDIA_NAMES, *(name for name in self._chosen if not name.isdecimal())}
        return sum(plain(cell) in names or text_rank(cell) is not None for cell in line.cells if len(cell) < 100)


def _names_picture(line: Line) -> bool:
    return _filled(line) > 1 and any(map(looks_like_media, line.cells))


def _is_wordy(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not looks_like_media(cell)


def _filled(line: Line) -> int:
    return sum(map(bool, line.cells))


def _usual_width(lines: Sequence[Line]) -> int:
    widths = Counter(len(line.cells) for line in lines)
    return max(widths, key=lambda width: (widths[width], width), default=0)
