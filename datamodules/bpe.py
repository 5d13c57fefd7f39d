"""Learns a byte-level BPE vocabulary, as a `tokenizer.json`. From version 1.0, `tokenizers` has no trainer."""

import heapq
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import pairwise
from typing import Any

# Words with their leading space, up to three digits, runs of punctuation, runs of white space.
_WORDS = r" ?{letter}+| ?{digit}{{1,3}}| ?{other}+|\s+(?!\S)|\s+"
_LONGEST_WORD = 64  # in bytes; longer ones are data rather than language, and slow to merge

Pair = tuple[int, int]


def count_words(texts: Iterable[str]) -> Counter[str]:
    pattern = _python_pattern()
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(pattern.findall(text))
    return counts


def train_bpe(counts: Mapping[str, int], size: int) -> dict[str, Any]:
    """A vocabulary of the 256 bytes and the commonest merges: `size` tokens, or fewer if the words run out."""
    words = {
        data: count for word, count in counts.items() if len(data := word.encode(errors="replace")) <= _LONGEST_WORD
    }
    tokens, merges = _learn_merges(words, size)
    regex = _WORDS.format(letter=r"[\p{L}\p{M}]", digit=r"\p{N}", other=r"[^\s\p{L}\p{M}\p{N}]")
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges},
    }


@cache
def _python_pattern() -> re.Pattern[str]:
    """The same split for `re`, which has no Unicode categories."""
    marks = "".join(chr(code) for code in range(0x10000) if unicodedata.category(chr(code))[0] == "M")
    return re.compile(_WORDS.format(letter=rf"(?:[^\W\d_]|[{marks}])", digit=r"\d", other=rf"(?:[^\s\w{marks}]|_)"))


def _byte_alphabet() -> list[str]:
    """How `tokenizer.json` spells bytes: printable ones as themselves, the others from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte)) if byte in hidden else chr(byte) for byte in range(256)]


def _learn_merges(word_counts: dict[bytes, int], size: int) -> tuple[list[str], list[list[str]]]:
    tokens, merges = _byte_alphabet(), []
    ids = {token: index for index, token in enumerate(tokens)}
    words, weights = [list(word) for word in word_counts], list(word_counts.values())
    counts: defaultdict[Pair, int] = defaultdict(int)
    holders: defaultdict[Pair, set[int]] = defaultdict(set)  # the words in which a pair occurs, or once did
    for index, word in enumerate(words):
        for pair in pairwise(word):
            counts[pair] += weights[index]
            holders[pair].add(index)
    heap = [(-count, pair) for pair, count in counts.items()]  # ties go to the lowest ids, so the result is fixed
    heapq.heapify(heap)

    while heap and len(tokens) < size:
        negated, best = heapq.heappop(heap)
        if counts[best] != -negated:  # the count has fallen since it was pushed
            if counts[best] > 0:
                heapq.heappush(heap, (-counts[best], best))
            continue
        merges.append([tokens[best[0]], tokens[best[1]]])
        merged = ids.setdefault(spelling := "".join(merges[-1]), len(tokens))
        if merged == len(tokens):
            tokens.append(spelling)
        created = set()
        for index in holders.pop(best):
            for pair in pairwise(words[index]):
                counts[pair] -= weights[index]
            words[index] = _merge(words[index], best, merged)
            for pair in pairwise(words[index]):
                counts[pair] += weights[index]
                if merged in pair:
                    holders[pair].add(index)
                    created.add(pair)
        for pair in created:
            heapq.heappush(heap, (-counts[pair], pair))
    return tokens, merges


def _merge(word: list[int], pair: Pair, merged: int) -> list[int]:
    result: list[int] = []
    for token in word:
        if token == pair[1] and result and result[-1] == pair[0]:
            result[-1] = merged
        else:
            result.append(token)
    return result
