"""The one place where bytes become text: compression, encodings and line ends, for every kind of file."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from k3lab.datamodules.convert.rows import Note
from k3lab.datamodules.errors import DataError

MAX_LINE_CHARACTERS = 256 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_CHUNK = 1 << 20
_DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b\x08": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_WESTERN = "cp1252"
_UNDECODED = re.compile("[\ud800-\udfff]")


class TextFile:
    """Lines end in "\\n" however they were saved. A stray byte is kept as a surrogate, for `check_text` to refuse."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.notes: list[Note] = []
        self.encoding = self._find_encoding(encoding)

    def lines(self, limit: int | None = None) -> Iterator[str]:
        """With `limit`, a longer line comes in pieces. Without, one past MAX_LINE_CHARACTERS is an error."""
        with self._text() as text:
            for line in iter(partial(text.readline, limit or MAX_LINE_CHARACTERS + 1), ""):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(f"{self.path} has a line of more than {MAX_LINE_CHARACTERS:,} characters")
                # Joined files have a byte-order mark at each seam, and DOS tools end theirs with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")

    def read(self, limit: int) -> str:
        with self._text() as text:
            content = text.read(limit + 1)
        if len(content) > limit:
            raise DataError(f"{self.path} is over the limit of {limit:,} characters for a file that is read whole")
        return content.lstrip("\ufeff").removesuffix("\x1a")

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with self._bytes() as stream, io.TextIOWrapper(stream, self.encoding, "surrogateescape") as text:
            yield text

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                start = file.read(8)
                file.seek(0)
                opener = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)
                yield opener(file) if opener else file
        except EOFError:
            raise DataError(f"{self.path} is cut off: its compressed data ends early") from None
        except UnicodeError as error:
            raise DataError(f"{self.path} is not valid text ({error}); --encoding names its encoding") from None
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}") from None

    def _find_encoding(self, given: str | None) -> str:
        with self._bytes() as stream:
            chunk = stream.read(_CHUNK)
            for mark, encoding in _BYTE_ORDER_MARKS.items():
                if chunk.startswith(mark):
                    return encoding
            if given:
                return given
            if chunk.count(0) * 50 > len(chunk):
                return self._wide_encoding(chunk)
            while chunk and chunk.isascii():
                chunk = stream.read(_CHUNK)
            chunk += stream.read(_CHUNK)
        decoded = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk, len(chunk) < _CHUNK)
        stray = len(_UNDECODED.findall(decoded))
        if stray <= len(decoded) - len(decoded.encode("ascii", "ignore")) - stray:
            return "utf-8"
        return self._legacy_encoding(chunk)

    def _wide_encoding(self, chunk: bytes) -> str:
        """UTF-16 without a mark: the high bytes of its ASCII characters are zero."""
        even, odd = chunk[0::2].count(0), chunk[1::2].count(0)
        if max(even, odd) < 4 * min(even, odd):
            raise DataError(f"{self.path} is not a text file; if it is one, --encoding names its encoding")
        return "utf-16-be" if even > odd else "utf-16-le"

    def _legacy_encoding(self, chunk: bytes) -> str:
        """Western European text has an accent here and there; other scripts come in runs and cannot be told apart."""
        word = next(word for word in chunk.split() if not word.isascii())[:40]
        if re.search(rb"[\x80-\xff]{4}|[\x81\x8d-\x90\x9d]", chunk):
            raise DataError(
                f"{self.path} is not UTF-8 (it holds {word!r}), and its bytes fit several encodings: "
                "name one with --encoding, such as cp1251, gbk, shift_jis or mac_roman"
            )
        example = word.decode(_WESTERN)
        self.notes.append(
            Note(f"{self.path} is not UTF-8 and was read as Windows-1252 ({example!r}); --encoding names another")
        )
        return _WESTERN


def check_text(text: str) -> str:
    if not text.isascii() and (stray := _UNDECODED.search(text)):
        context = text[max(0, stray.start() - 20) : stray.end() + 20]
        raise DataError(f"its text is not valid Unicode near {context!a}; --encoding names the file's encoding")
    return text


def kind_of(path: Path) -> str:
    """The lower-case extension beneath any compression: "jsonl" for `a.JSONL.gz`."""
    name = path.name.lower()
    return Path(Path(name).stem if name.endswith(COMPRESSED_SUFFIXES) else name).suffix.removeprefix(".")
