"""Text to token ids and back, with K3's special tokens."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from k3lab.datamodules.bpe import count_words, train_bpe
from k3lab.datamodules.errors import DataError
from k3lab.datamodules.files import write_atomically

BOS, EOS, PAD = "[BOS]", "[EOS]", "[PAD]"
END_OF_MESSAGE, OPEN, CLOSE, SEPARATOR = "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"
MEDIA_BEGIN, MEDIA_CONTENT = "<|media_begin|>", "<|media_content|>"
MEDIA_END, MEDIA_PAD = "<|media_end|>", "<|media_pad|>"
SPECIAL_TOKENS = (
    *(BOS, EOS, END_OF_MESSAGE, OPEN, CLOSE, SEPARATOR),
    *(MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD, PAD),
)
MIN_VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)


class Tokenizer:
    """Any `tokenizer.json`. The special tokens that it lacks get the ids after its last."""

    def __init__(self, spec: dict[str, Any]) -> None:
        spec = _with_special_tokens(spec)
        self._json = json.dumps(spec, ensure_ascii=False)
        self._backend = _load_backend(self._json)
        options = {"add_special_tokens": False}
        if hasattr(self._backend, "compile"):  # tokenizers 1.0 and later
            self._backend = self._backend.compile()
            options["encode_special_tokens"] = True
        else:
            self._backend.encode_special_tokens = True
        self._encode = partial(self._backend.encode, **options)
        self._is_byte_level = spec["model"].get("byte_level") or '"ByteLevel"' in json.dumps(spec.get("decoder"))

        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.special_ids: dict[str, int] = {token: self._backend.token_to_id(token) for token in SPECIAL_TOKENS}
        self.bos_id, self.eos_id, self.pad_id = (self.special_ids[token] for token in (BOS, EOS, PAD))
        self.media_pad_id = self.special_ids[MEDIA_PAD]
        self.stop_ids = (self.eos_id, self.special_ids[END_OF_MESSAGE])
        reserved = [entry["content"] for entry in spec["added_tokens"] if entry.get("special")]
        self._reserved_ids = frozenset(map(self._backend.token_to_id, reserved))
        self._inside_reserved = "|".join(f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})" for name in reserved)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """A byte-level BPE of `vocab_size` tokens with the special ones, or fewer if the text has no more to merge."""
        return cls.from_word_counts(count_words(texts), vocab_size)

    @classmethod
    def from_word_counts(cls, counts: Mapping[str, int], vocab_size: int) -> Self:
        if vocab_size < MIN_VOCAB_SIZE:
            raise DataError(
                f"vocab_size must be at least {MIN_VOCAB_SIZE} to hold the bytes and special tokens, got {vocab_size}"
            )
        return cls(train_bpe(counts, vocab_size - len(SPECIAL_TOKENS)))

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            return cls(json.loads(text))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(f"this is not a tokenizer.json ({type(error).__name__}: {error})") from None

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """`path` is a `tokenizer.json`, or a folder that holds one."""
        path = Path(path).expanduser()
        path = path / "tokenizer.json" if path.is_dir() else path
        try:
            return cls.from_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise DataError(f"cannot read the tokenizer {path}: {error}") from None

    def to_json(self) -> str:
        return self._json

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self._json)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self._json,)

    def encode(self, text: str) -> list[int]:
        """Ordinary tokens only: a special token's spelling stays text."""
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise DataError(f"the text is not valid Unicode at character {error.start}") from None
        ids = self._encode(text).ids
        if self._reserved_ids.isdisjoint(ids):
            return ids
        # Some vocabularies also list the special tokens as ordinary words.
        return [token for piece in re.split(self._inside_reserved, text) for token in self._encode(piece).ids]

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """Ids past the vocabulary, which a model with a wider output can sample, spell nothing."""
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=skip_special)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """[vocab_size] UTF-8 bytes that each token spells: exact if byte-level, else as its name suggests."""
        sizes = np.zeros(self.vocab_size, np.int32)
        for name, token in self._backend.get_vocab().items():
            sizes[token] = len(name) if self._is_byte_level else _spelled_bytes(name)
        return sizes


def _spelled_bytes(name: str) -> int:
    if re.fullmatch("<0x[0-9A-F]{2}>", name):
        return 1
    return len(name.removeprefix("##").replace("▁", " ").encode())


def _load_backend(text: str) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # before 1.0, the library raises a bare Exception
        raise ValueError(error) from error


def _with_special_tokens(spec: dict[str, Any]) -> dict[str, Any]:
    """Also turns off padding, truncation and dropout, which would change or lose tokens."""
    vocab = spec["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {entry[0]: index for index, entry in enumerate(vocab)}
    added = {entry["content"]: entry for entry in spec.get("added_tokens") or []}
    free = max([*ids.values(), *(entry["id"] for entry in added.values())], default=-1) + 1
    for token in SPECIAL_TOKENS:
        known = added[token]["id"] if token in added else ids.get(token)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added[token] = {"id": free if known is None else known, "content": token, **flags, "special": True}
        free += known is None
    model = spec["model"] | ({"dropout": None} if spec["model"].get("dropout") else {})
    return spec | {"model": model, "added_tokens": list(added.values()), "padding": None, "truncation": None}
