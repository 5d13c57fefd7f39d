"""Names for the beginnings of a sequence. Equal names mean equal tokens, equal pictures and equal weights."""

import hashlib
import math
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3lab.datamodules import Encoded
from k3lab.model import ModelConfig

HASH_BLOCK = 64  # Tokens: a whole number of pages.
SYMBOL_BYTES = 8

_SECRET = secrets.token_bytes(16)  # So that nobody can look for two pictures with one symbol.


class Prefix(NamedTuple):
    keys: list[bytes]  # keys[i] is a hash of the weights' version and the first i hash blocks.
    symbols: bytes  # One for each token: its id, or for a picture's token a hash of that picture.

    @classmethod
    def of(cls, sequence: Encoded, config: ModelConfig, version: int) -> "Prefix":
        symbols = np.frombuffer(array("q", sequence.ids), np.int64)
        if sequence.patches is not None and sequence.grid_thws is not None:
            assert config.vision_config is not None
            grids, merged = sequence.grid_thws.cpu(), math.prod(config.vision_config.merge_kernel_size)
            pictures = sequence.patches.cpu().contiguous().split(grids.prod(1).tolist())
            own = [_symbol(grid.numpy(), patches.numpy()) for grid, patches in zip(grids, pictures, strict=True)]
            symbols[symbols == config.media_placeholder_token_id] = np.repeat(own, grids[:, 1:].prod(1) // merged)
        return cls([version.to_bytes(32)], b"")._extended(symbols.tobytes())

    @property
    def length(self) -> int:
        return len(self.symbols) // SYMBOL_BYTES

    def then(self, tokens: Sequence[int]) -> "Prefix":
        return self._extended(array("q", tokens).tobytes())

    def after(self, blocks: int, length: int) -> bytes:
        """The symbols that follow so many hash blocks, among the first `length`."""
        return self.symbols[blocks * HASH_BLOCK * SYMBOL_BYTES : length * SYMBOL_BYTES]

    def _extended(self, more: bytes) -> "Prefix":
        keys, symbols, size = list(self.keys), self.symbols + more, HASH_BLOCK * SYMBOL_BYTES
        for end in range(len(keys) * size, len(symbols) + 1, size):
            keys.append(hashlib.sha256(keys[-1] + symbols[end - size : end]).digest())
        return Prefix(keys, symbols)


def common_blocks(first: list[bytes], second: list[bytes]) -> int:
    """How many hash blocks two sequences with these keys begin with alike."""
    return bisect_left(range(1, min(len(first), len(second))), True, key=lambda index: first[index] != second[index])


def _symbol(grid: np.ndarray, patches: np.ndarray) -> int:
    """Negative, as no id is."""
    digest = hashlib.sha256(_SECRET + grid.tobytes())
    digest.update(patches.data)
    return ~(int.from_bytes(digest.digest()[:SYMBOL_BYTES]) >> 1)
