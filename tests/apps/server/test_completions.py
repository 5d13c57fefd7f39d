"""What the official client gets, and what the model is shown."""

import json

import pytest
import torch

from k3lab.datamodules import Media, Message, ToolCall, encode_chat, parse_reply
from k3lab.inference import Engine, Sampling
from tests.apps.server.helpers import ADD, ENDLESS, TOKENIZER, dictate, picture, png, reply_tokens, user, wait_for

CALLS = [ToolCall("add", {"a": 1, "note": "naïve"}), ToolCall("add", {})]


def both_ways(server, messages, **settings):
    """The whole answer's choice and usage, once the stream has been seen to add up to the same."""
    whole = server.chat(messages, **settings)
    chunks = list(server.chat(messages, stream=True, stream_options={"include_usage": True}, **settings))
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[-1].choices == []
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    for choice in whole.choices:
        entries = [entry for chunk in chunks for entry in chunk.choices if entry.index == choice.index]
        assert [entry.finish_reason for entry in entries] == [None] * (len(entries) - 1) + [choice.finish_reason]
        assert entries[0].delta.role == "assistant"
        for name in ("content", "reasoning_content"):
            streamed = "".join(getattr(entry.delta, name, None) or "" for entry in entries)
            assert streamed == (getattr(choice.message, name, None) or "")
        calls = [(call.index, call.function.arguments) for entry in entries for call in entry.delta.tool_calls or ()]
        assert calls == list(enumerate(call.function.arguments for call in choice.message.tool_calls or ()))
    return whole


def test_sampled_choices_are_the_engines_own(server):
    data, settings = png((60, 30)), {"temperature": 0.7, "top_p": 0.9, "extra_body": {"top_k": 50}}
    messages = user(picture(data), {"type": "text", "text": "?"})
    whole = both_ways(server, messages, n=2, seed=5, max_completion_tokens=6, **settings)
    engine = Engine(server.engine.model, TOKENIZER, server.engine.image_processor)
    prompt = encode_chat(TOKENIZER, engine.image_processor, [Message("user", [Media(data, "png"), "?"])])
    expected = engine.generate([prompt] * 2, [Sampling(6, 0.7, seed, 50, 0.9) for seed in (5, 6)])
    texts = [parse_reply(TOKENIZER, [*generation.tokens, TOKENIZER.eos_id]).response for generation in expected]
    assert [choice.message.content for choice in whole.choices] == texts and texts[0] != texts[1]
    assert whole.usage.prompt_tokens == len(prompt.ids)
    assert len({server.chat(user("?"), max_tokens=6).choices[0].message.content for _ in range(4)}) > 1


def test_thinking_and_calls_come_back_and_are_shown_again_as_they_were_written(server, monkeypatch):
    prompts, tokens = [], reply_tokens("魚だ", "hm ☃", CALLS)
    dictate(monkeypatch, lambda generation: prompts.append(generation.prompt.ids) or tokens)
    messages = [{"role": "developer", "content": "Be brief."}, *user("1?")]
    whole = both_ways(server, messages, tools=[ADD], reasoning_effort="medium")
    message, usage = whole.choices[0].message, whole.usage
    assert (message.content, message.reasoning_content, whole.choices[0].finish_reason) == (
        "魚だ",
        "hm ☃",
        "tool_calls",
    )
    assert [ToolCall(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
    assert usage.completion_tokens == len(tokens) == usage.total_tokens - usage.prompt_tokens
    assert usage.completion_tokens_details.reasoning_tokens == len(TOKENIZER.encode("hm ☃"))

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": n}
        for call, n in zip(message.tool_calls, "12", strict=True)
    ]
    next_turn = [*messages, message.model_dump(), *reversed(results)]
    again = server.chat(next_turn, tools=[ADD], reasoning_effort="high", max_tokens=1)
    asked = [Message("system", ["Be brief."]), Message("user", ["1?"]), Message("assistant", ["魚だ"], "hm ☃", CALLS)]
    asked += [Message("tool", ["1"]), Message("tool", ["2"])]
    assert prompts[-1] == encode_chat(TOKENIZER, None, asked, tools=[ADD], effort="high").ids
    assert again.usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens


@pytest.mark.parametrize(("settings", "calls"), [({"parallel_tool_calls": False}, 1), ({"tool_choice": "none"}, 0)])
def test_a_client_gets_no_more_calls_than_it_takes(server, monkeypatch, settings, calls):
    dictate(monkeypatch, lambda _: reply_tokens("", None, CALLS[::-1]))
    whole = server.chat(user("?"), tools=[ADD], **settings)
    (choice,) = whole.choices
    assert (len(choice.message.tool_calls or ()), choice.message.content) == (calls, None if calls else "")
    shown = encode_chat(TOKENIZER, None, [Message("user", ["?"])], tools=[ADD] * calls)
    assert whole.usage.prompt_tokens == len(shown.ids)


def test_a_stop_string_ends_the_response_and_not_the_thinking_or_the_markup(server, monkeypatch):
    tokens = reply_tokens("x!y!!z", "!!")
    dictate(monkeypatch, lambda _: [*tokens[: tokens.index(*TOKENIZER.encode("z"))], *ENDLESS])
    whole = both_ways(server, user("?"), stop=["!!", "think"], reasoning_effort="low", max_tokens=90_000)
    (choice,) = whole.choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("!!", "x!y", "stop")
    assert whole.usage.completion_tokens == tokens.index(*TOKENIZER.encode("z"))
    wait_for(lambda: not server.engine.unfinished)


@pytest.mark.parametrize(
    ("tokens", "content", "reason"),
    [
        (TOKENIZER.encode("xyz!魚"), "xyz!", "length"),  # What might have begun the stop string is given too.
        ([*TOKENIZER.encode("x"), TOKENIZER.eos_id], "x", "stop"),
        ([*TOKENIZER.encode("x"), TOKENIZER.bos_id, *ENDLESS[:9]], "x", "stop"),
    ],
)
def test_a_reply_that_is_cut_off_or_malformed_gives_what_could_be_read(server, monkeypatch, tokens, content, reason):
    dictate(monkeypatch, lambda _: tokens)
    (choice,) = both_ways(server, user("?"), max_tokens=4, stop="!!").choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_a_repeated_prompt_is_cached_but_not_past_another_picture(server):
    def ask(colour):
        noise = "".join(map(chr, torch.randint(97, 123, (200,), generator=torch.manual_seed(1)).tolist()))
        whole = server.chat(user(picture(png(colour=colour)), {"type": "text", "text": noise}), max_tokens=4, seed=1)
        return whole.usage.prompt_tokens_details.cached_tokens, whole.choices[0].message.content

    (none, first), (many, second), (other, _) = map(ask, ["blue", "blue", "green"])
    assert (none, other, second) == (0, 0, first) and many >= 128


def test_the_model_is_listed_and_neutral_settings_pass(server):
    assert [model.id for model in server.client.models.list()] == ["toy"]
    neutral = {"frequency_penalty": 0.0, "logprobs": False, "user": "me", "tools": None, "temperature": 0}
    assert server.chat(user("?"), max_tokens=1, **neutral).usage.completion_tokens == 1
