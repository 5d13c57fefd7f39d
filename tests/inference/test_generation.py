from itertools import pairwise
from types import SimpleNamespace

import pytest

from k3lab.datamodules import Encoded
from k3lab.inference import Generation, Sampling
from tests.datamodules.streams import BYTES


def texts(tokens, tokenizer=BYTES, **settings):
    """The text after each token that is taken, and the generation."""
    generation, seen = Generation(Encoded([0]), Sampling(len(tokens), **settings), tokenizer), []
    for token in tokens:
        finished = generation._append(token, 0.0)
        seen.append(generation.text)
        if finished:
            break
    assert all(later.startswith(earlier) for earlier, later in pairwise(seen))
    return seen, generation


def test_characters_appear_whole():
    seen, generation = texts([*BYTES.encode("aé😀"), BYTES.eos_id])
    assert seen == ["a", "a", "aé", "aé", "aé", "aé", "aé😀", "aé😀"]
    assert generation.finish_reason == "stop"


def test_bytes_that_spell_nothing_are_shown_once_that_is_certain():
    lead = BYTES.encode("é")[:1]
    assert texts([*lead, *BYTES.encode("a"), *lead])[0] == ["", "\ufffda", "\ufffda\ufffd"]


@pytest.mark.parametrize(
    ("text", "stop", "expected", "reason"),
    [
        ("a\nb\n\nc", "\n\n", ["a", "a", "a\nb", "a\nb", "a\nb"], "stop"),
        ("xab", ["abc"], ["x", "x", "xab"], "length"),
        ("aaab.", ["aab"], ["", "", "a", "a"], "stop"),
        ("xabc", ["abc", "b"], ["x", "x", "xa"], "stop"),
        ("aéb", ["é"], ["a", "a", "a"], "stop"),
    ],
)
def test_a_stop_string_is_never_shown(text, stop, expected, reason):
    seen, generation = texts(BYTES.encode(text), stop=stop)
    assert (seen, generation.finish_reason) == (expected, reason)


def test_tokens_of_whole_words_keep_their_spaces_and_may_hold_a_stop():
    words = [" one", " two. Three", " four"]
    tokenizer = SimpleNamespace(stop_ids=(), decode=lambda ids: "".join(words[i] for i in ids).removeprefix(" "))
    assert texts([0, 1, 2], tokenizer)[0][-1] == "one two. Three four"
    assert texts([0, 1, 2], tokenizer, stop=".")[0] == ["one", "one two"]
