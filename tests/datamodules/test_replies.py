import random
import re
from dataclasses import replace

import pytest
import torch

from k3lab.datamodules import DataError, Message, Reply, ToolCall, encode_chat, encode_follow_up, parse_reply
from k3lab.datamodules.encoding import Encoder
from k3lab.datamodules.samples import Sample
from k3lab.vision import ImageProcessor
from tests.datamodules.streams import BYTES, picture

PROCESSOR = ImageProcessor()
TOOLS = [{"type": "function", "function": {"name": "now"}}]
ARGUMENTS = {'c"&amp;': 'S"o <|close|>', "n": [1, 2.5], "ok": True, "none": None, "digits": "12", "map": {"é": 1}}
ASKED = Message("user", [picture(30, 20), "hi"])
CALLING = Message("assistant", ["voilà"], "hm é", (ToolCall('a"&b', ARGUMENTS), ToolCall("now", {})))
SIGNS = {"(": "<|open|>", ")": "<|close|>", "|": "<|sep|>", "$": "<|end_of_msg|>", "^": "[EOS]"}


def as_trained(messages, effort):
    return Encoder(BYTES, PROCESSOR).encode(Sample(messages=messages, tools=TOOLS, effort=effort)).ids.tolist()


def reply_tokens(message, effort):
    prompt = encode_chat(BYTES, PROCESSOR, [ASKED], tools=TOOLS, effort=effort).ids
    whole = as_trained([ASKED, message], effort)
    assert whole[: len(prompt)] == prompt
    return whole[len(prompt) :]


def spelled(text):
    pieces = re.split(r"([()|$^])", text)
    return [token for p in pieces for token in ([BYTES.special_ids[SIGNS[p]]] if p in SIGNS else BYTES.encode(p))]


@pytest.mark.parametrize(("effort", "reasoning"), [("low", "hm é"), (None, None)])
def test_a_reply_reads_back_as_the_message_that_training_renders(effort, reasoning):
    message = replace(CALLING, reasoning=reasoning)
    reply = parse_reply(BYTES, reply_tokens(message, effort), effort)
    assert (reply.message, reply.complete, reply.error) == (message, True, None)
    assert reply.thinking_tokens == (5 if effort else 0)


def test_every_beginning_of_a_reply_is_unfinished_and_only_grows():
    tokens, last = reply_tokens(CALLING, "max"), Reply()
    for count in range(len(tokens)):
        reply = parse_reply(BYTES, tokens[:count], "max")
        assert (reply.complete, reply.error) == (False, None)
        assert reply.reasoning.startswith(last.reasoning) and reply.response.startswith(last.response)
        assert reply.tool_calls == CALLING.tool_calls[: len(reply.tool_calls)]
        last = reply


CALL = 'ok)response|(tools|(call tool="f"|%s)call|)tools|)message|$'


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("ok^", "expected <|close|> at token 2, found '[EOS]'"),
        ("ok)think|", "expected the closing of response, found 'think'"),
        ("ok)response|(tools|(call|", "expected the opening of call with tool"),
        (CALL % '(argument key="n" type="number"|one)argument|', "'n' is not JSON of type 'number'"),
        (CALL % '(argument key="n" type="number"|true)argument|', "'n' is not JSON of type 'number'"),
        (CALL % '(argument key="n" type="number"|NaN)argument|', "'n' is not JSON of type 'number'"),
        (CALL % ('(argument key="n" type="array"|' + "[" * 5000 + ")argument|"), "'n' is not JSON"),
        (CALL % ('(argument key="n" type="null"|null)argument|' * 2), "'n' is given twice"),
    ],
    ids=range(8),
)
def test_bad_markup_is_named_and_the_response_survives(text, error):
    reply = parse_reply(BYTES, spelled(text))
    assert (reply.response, reply.tool_calls, reply.complete) == ("ok", (), False)
    assert error in reply.error


def test_damaged_replies_never_raise():
    chance, tokens, errors = random.Random(0), reply_tokens(CALLING, "max"), 0
    for _ in range(200):
        damaged = [chance.randrange(BYTES.vocab_size + 5) if chance.random() < 0.01 else token for token in tokens]
        errors += parse_reply(BYTES, damaged, "max").error is not None
    assert 100 < errors < 200


def test_a_follow_up_appends_what_encoding_the_whole_conversation_would():
    tokens = reply_tokens(CALLING, "high")
    reply, results = parse_reply(BYTES, tokens, "high"), [Message("tool", ["sun"]), Message("tool", [picture(60, 30)])]
    first = encode_chat(BYTES, PROCESSOR, [ASKED], tools=TOOLS, effort="high")
    appended = first.then(tokens).then(encode_follow_up(BYTES, PROCESSOR, reply, results, effort="high"))
    whole = encode_chat(BYTES, PROCESSOR, [ASKED, CALLING, *results], tools=TOOLS, effort="high")
    assert appended.ids == whole.ids
    assert torch.equal(appended.patches, whole.patches) and torch.equal(appended.grid_thws, whole.grid_thws)
    with pytest.raises(DataError, match="answers no call"):
        encode_follow_up(BYTES, PROCESSOR, reply, results * 2)
