"""From what a user writes (a path, folder, glob, brace range, URL or command) to open byte streams."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import urlparse
from urllib.request import url2pathname

from braceexpand import braceexpand
from webdataset.gopen import gopen_schemes

from k3lab.datamodules.errors import DataError
from k3lab.datamodules.signals import stop_signals_blocked

MAX_SHARDS = 1_000_000
SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_SCHEME = re.compile(r"(pipe|file):|([a-z][a-z0-9+]*)://")
_JOINER = re.compile(r"(?:(?<=\.tar)|(?<=gz))::(?!pipe:)")  # webdataset's way to list several patterns in one
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"\xfd7zXZ\0": lzma.open}
_DECOMPRESSORS |= {b"BZh%d1AY" % level: bz2.open for level in range(1, 10)}


def find_shards(patterns: str | Sequence[str], split: str | None = None) -> list[str]:
    """Every shard that the patterns name, once each. A local one that is missing is an error.

    A folder stands for the shards in it and below it. When it holds several splits, as `train-*.tar` beside
    `val-*.tar` or as `train/` beside `val/`, then `split` picks one, so that validation is never trained on.
    """
    shards: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        for name in _expand(pattern):
            shards += _find(name, split)
    return list(dict.fromkeys(shards))


def _expand(pattern: str) -> list[str]:
    if os.path.exists(pattern):  # noqa: PTH110 (Path.exists raises on a name too long to be a file)
        return [pattern]
    try:
        expanded = (name for part in _JOINER.split(pattern) for name in braceexpand(part, escape=False))
        names = list(islice(expanded, MAX_SHARDS + 1))
    except ValueError:
        raise DataError(f"the braces in {pattern} do not match") from None
    if len(names) > MAX_SHARDS:
        raise DataError(f"{pattern} names more than {MAX_SHARDS:,} shards")
    return names


def _scheme(name: str) -> str | None:
    match = _SCHEME.match(name)
    return match and (match[1] or match[2])


def _find(name: str, split: str | None) -> list[str]:
    scheme = _scheme(name)
    if scheme == "file":
        name = url2pathname(urlparse(name).path)
    elif scheme:
        if scheme not in gopen_schemes:
            known = ", ".join(sorted(set(gopen_schemes) - {"__default__", "pipe"}))
            raise DataError(f"cannot open {name}: use one of {known}, or a command such as 'pipe:aws s3 cp URL -'")
        return [name]
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path's raises on a name like ~draft.tar)
    if os.path.isdir(path):  # noqa: PTH112
        return _in_folder(path, split)
    if os.path.exists(path):  # noqa: PTH110
        return [str(path)]
    if not glob.has_magic(name):
        raise DataError(f"the shard {name} does not exist")
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    # Tools leave statistics and tables beside their shards, and `folder/*` matches those too.
    shards = [str(match) for match in matches if _is_shard(match)]
    shards = shards or [shard for match in matches if match.is_dir() for shard in _in_folder(match, None)]
    if not shards:
        raise DataError(f"no shard ({', '.join(SUFFIXES)}) matches {name}")
    return shards


def _is_shard(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and not path.name.startswith(".") and not path.is_dir()


def _in_folder(folder: Path, split: str | None) -> list[str]:
    # Unlike Path.rglob, this follows linked folders and leaves out hidden ones.
    below = [folder / name for name in glob.glob("**/*", root_dir=folder, recursive=True)]  # noqa: PTH207
    shards = sorted(filter(_is_shard, below))
    if not shards:
        raise DataError(f"{folder} holds no shards ({', '.join(SUFFIXES)}); `k3lab data pack` makes them from files")
    splits = [_split_of(shard.relative_to(folder)) for shard in shards]
    if split is None or len(set(splits)) == 1:
        return [str(shard) for shard in shards]
    wanted = {"train", None} if split == "train" else {split}
    chosen = [str(shard) for shard, found in zip(shards, splits, strict=True) if found in wanted]
    if not chosen:
        raise DataError(f"{folder} holds several splits, but none named {split}: name the shards with a glob")
    return chosen


def _split_of(path: Path) -> str | None:
    match = re.search(r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test))(?![a-z])", str(path).lower())
    return match and (match[1] or match[2] or match[3])


@contextmanager
def open_shard(shard: str) -> Iterator[BinaryIO]:
    """The shard's uncompressed bytes. Failing to fetch them is a DataError, never a shorter stream."""
    with ExitStack() as stack:
        try:
            raw = _Download(shard) if _scheme(shard) else io.FileIO(shard)
            stream = stack.enter_context(io.BufferedReader(raw, 1 << 16))
            start = stream.peek(8)
        except OSError as error:
            raise DataError(f"cannot open the shard {shard}: {error}") from None
        for magic, decompress in _DECOMPRESSORS.items():
            if start.startswith(magic):
                stream = stack.enter_context(decompress(stream))
        yield cast(BinaryIO, stream)


class _Download(io.RawIOBase):
    """The output of webdataset's program for a URL. Only `pipe:` runs in a shell; the others get an argument."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._pipe = None
        with stop_signals_blocked():  # the program inherits this, and outlasts a Ctrl-C as the trainer does
            self._pipe = gopen_schemes[_scheme(url)](url, "rb")
        self._pipe.ignore_errors = True  # its status is judged here, where an early close is told from a failure

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        assert self._pipe is not None
        count = self._pipe.stream.readinto(buffer)
        if count == 0 and (status := self._pipe.proc.wait()) != 0:
            program = self._pipe.proc.args
            name = "the command" if isinstance(program, str) else program[0]
            raise DataError(f"cannot read the shard {self._url}: {name} exited with status {status}")
        return count

    def close(self) -> None:
        if self._pipe is not None and not self.closed:
            self._pipe.proc.kill()
            self._pipe.close()
        super().close()
