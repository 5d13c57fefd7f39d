"""Which fields of a file hold the picture and the text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from k3lab.datamodules.convert.media import is_url, looks_like_media
from k3lab.datamodules.convert.options import PackOptions
from k3lab.datamodules.errors import DataError

# In order of preference, without case, spaces or punctuation.
TEXT_NAMES = (
    *("caption", "captions", "text", "txt", "sentences", "sentence", "comment", "description", "alttext", "alt"),
    *("content", "body", "raw", "prompt", "title"),
)
# These describe a picture. Without one they usually lead up to another column: a completion, or an article.
_LEADING_NAMES = ("prompt", "title")
_REPLIES = ("completion", "response", "answer", "output")
_PICTURE_NAMES = ("image", "imagepath", "imagefile", "imagename", "img", "imgpath", "video", "videopath", "imageid")
# Text corpora have these too, so the name alone proves nothing.
_FILE_NAMES = ("filename", "filepath", "file", "path", "photo", "picture", "images", "imageurl", "url")
MEDIA_NAMES = (*_PICTURE_NAMES, *_FILE_NAMES)

Fields = dict[str, Any]


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def text_rank(name: str) -> int | None:
    """Lower is likelier to be the text. Numbered columns, `caption_1` and `caption_2`, rank alike."""
    stem = plain(name).rstrip("0123456789")
    return TEXT_NAMES.index(stem) if stem in TEXT_NAMES else None


@dataclass(frozen=True)
class Columns:
    media: str | None
    texts: tuple[str, ...]

    def __str__(self) -> str:
        texts = f"text from {_listed(self.texts)}"
        return texts if self.media is None else f"pictures from {self.media!r}, {texts}"


def find_columns(rows: Sequence[Fields], options: PackOptions, has_pictures: bool) -> Columns:
    """Judge by the first rows. `has_pictures` says that the file is known to describe pictures."""
    names = _names(rows)
    media = find_media_column(rows, options, has_pictures)
    if media is None and has_pictures:
        raise DataError(f"none of its columns ({_listed(names)}) names a picture; choose one with --image-column")
    if options.text_column:
        return Columns(media, (_chosen(options.text_column, names, "--text-column"),))

    others = [name for name in names if name != media]
    ranks = {name: rank for name in others if (rank := text_rank(name)) is not None and _mostly(rows, name, _is_text)}
    if ranks and (media is not None or TEXT_NAMES[min(ranks.values())] not in _LEADING_NAMES):
        return Columns(media, tuple(name for name, rank in ranks.items() if rank == min(ranks.values())))
    wordy = [name for name in others if _mostly(rows, name, _has_words)]
    phrases = [name for name in wordy if _mostly(rows, name, _is_phrase) or name in ranks or plain(name) in _REPLIES]
    candidates = phrases or wordy
    if len(candidates) == 1:
        return Columns(media, (candidates[0],))
    if not candidates:
        raise DataError(f"none of its columns ({_listed(names)}) holds text; choose a column with --text-column")
    has_replies = any(plain(name) in _REPLIES for name in candidates)
    hint = ", or write each pair as the `messages` of a conversation" * has_replies
    raise DataError(f"the text could be in {_listed(candidates)}; choose a column with --text-column{hint}")


def find_media_column(rows: Sequence[Fields], options: PackOptions, has_pictures: bool = False) -> str | None:
    names = _names(rows)
    if options.image_column == "none":
        return None
    if options.image_column:
        return _chosen(options.image_column, names, "--image-column")
    known = sorted((name for name in names if plain(name) in MEDIA_NAMES), key=lambda n: MEDIA_NAMES.index(plain(n)))
    found = [name for name in names if text_rank(name) is None and _mostly(rows, name, looks_like_media)]
    found = [name for name in found if not _mostly(rows, name, is_url)] or found
    found = [name for name in found if name in known] or found
    # Two names for the same files, such as `file_name` and `path`, are no reason to stop.
    if len({_last_name(rows, name) for name in found}) > 1:
        raise DataError(f"the pictures could be in {_listed(found)}; choose a column with --image-column")
    if found:
        return max(found, key=lambda name: sum(len(str(row.get(name))) for row in rows[:1]))
    certain = [name for name in known if has_pictures or plain(name) in _PICTURE_NAMES]
    return next((name for name in certain if _mostly(rows, name, bool)), None)


def _chosen(choice: str, names: Sequence[str], flag: str) -> str:
    for name in names:
        if plain(name) == plain(choice):
            return name
    if choice.isdecimal() and 1 <= int(choice) <= len(names):
        return names[int(choice) - 1]
    raise DataError(f"{flag} {choice} is not one of its columns: {_listed(names)}")


def _names(rows: Sequence[Fields]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _mostly(rows: Sequence[Fields], name: str, test: Callable[[Any], bool]) -> bool:
    values = [row[name] for row in rows if row.get(name) not in (None, "", [])]
    return bool(values) and 2 * sum(map(test, values)) >= len(values)


def _last_name(rows: Sequence[Fields], name: str) -> str:
    value = next(row[name] for row in rows if row.get(name))
    return re.split(r"[/\\]", value)[-1] if isinstance(value, str) else name


def _is_text(value: Any) -> bool:
    return isinstance(value, str | list)


def _has_words(value: Any) -> bool:
    if isinstance(value, list):
        return any(_has_words(item) for item in value if isinstance(item, str))
    return isinstance(value, str) and any(map(str.isalpha, value)) and not (looks_like_media(value) or is_url(value))


def _is_phrase(value: Any) -> bool:
    return isinstance(value, list) or " " in str(value).strip() or not str(value).isascii()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])
