"""From a request to what the engine takes. Sizes are checked before anything is decoded or tokenised."""

import base64
import re
import secrets
from dataclasses import dataclass
from typing import Any

from k3lab.apps.server.errors import ApiError
from k3lab.apps.server.schema import EFFORTS, ChatMessage, ChatRequest, ImagePart, TextPart, read_request
from k3lab.datamodules import DataError, Encoded, Media, Message, Tokenizer, ToolCall, encode_chat
from k3lab.datamodules.samples import Part
from k3lab.inference import Sampling
from k3lab.vision import ImageError, ImageProcessor, image_size

# Of a whole request. A file of a few kilobytes can hold a picture of hundreds of megabytes.
MAX_PICTURES, MAX_PIXELS = 256, 100_000_000

_DATA_URL = re.compile(r"data:image/[^,]{1,100};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Order:
    """A request that is ready to run: a sampling for each choice, and how to read and send the replies."""

    prompt: Encoded
    samplings: list[Sampling]
    effort: str | None
    stop: tuple[str, ...]  # Not the engine's, which would also find them in the thinking and in the markup.
    max_calls: int | None
    stream: bool
    streams_usage: bool


@dataclass(frozen=True)
class Prompter:
    """`context` bounds a prompt with its reply. `max_tokens` and `effort` serve a request that names none."""

    tokenizer: Tokenizer
    processor: ImageProcessor | None
    context: int
    max_tokens: int
    effort: str | None

    def order(self, body: bytes) -> Order:
        request = read_request(body)
        effort = EFFORTS[request.reasoning_effort] if request.reasoning_effort else self.effort
        may_call = request.tool_choice != "none"
        try:
            messages = [_message(message) for message in request.messages]
            tools = request.tools if may_call else []
            self._check_sizes(messages, tools)
            prompt = encode_chat(self.tokenizer, self.processor, messages, tools=tools, effort=effort)
        except (DataError, ImageError) as error:
            raise ApiError(400, "invalid_request", f"messages: {str(error)[:300]}", "messages") from None
        return Order(
            prompt,
            self._samplings(request, len(prompt.ids)),
            effort,
            tuple(request.stop),
            max_calls=(None if request.parallel_tool_calls else 1) if may_call else 0,
            stream=request.stream,
            streams_usage=request.stream_options.include_usage,
        )

    def _check_sizes(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        parts = [part for message in messages for part in message.content]
        pictures = [part for part in parts if isinstance(part, Media)]
        if len(pictures) > MAX_PICTURES:
            raise ApiError(413, "too_large", f"a request may have {MAX_PICTURES} pictures, not {len(pictures)}")
        pixels = sum(width * height for width, height in (image_size(picture.data) for picture in pictures))
        if pixels > MAX_PIXELS:
            raise ApiError(413, "too_large", f"a request's pictures may have {MAX_PIXELS:,} pixels, not {pixels:,}")
        calls = [[call.name, call.arguments] for message in messages for call in message.tool_calls]
        characters = _characters([parts, [message.reasoning for message in messages], calls, tools])
        if (fewest := characters // int(self.tokenizer.token_bytes.max())) > self.context:
            raise self._too_long(f"the messages have at least {fewest:,} tokens")

    def _samplings(self, request: ChatRequest, prompt_tokens: int) -> list[Sampling]:
        asked, room = request.max_completion_tokens or request.max_tokens, self.context - prompt_tokens
        if room < (asked or 1):
            reply = f", and the reply may have {asked:,}" if asked else ""
            raise self._too_long(f"the messages have {prompt_tokens:,} tokens{reply}")
        seed = secrets.randbits(64) if request.seed is None else request.seed
        length = asked or min(room, self.max_tokens)
        return [
            Sampling(length, request.temperature, (seed + index) % 2**64, request.top_k, request.top_p)
            for index in range(request.n)
        ]

    def _too_long(self, fact: str) -> ApiError:
        return ApiError(400, "context_length_exceeded", f"{fact}, but the context holds {self.context:,}", "messages")


def _characters(value: object) -> int:
    """In all the text within lists and dicts."""
    if isinstance(value, dict):
        return _characters([*value, *value.values()])
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _message(message: ChatMessage) -> Message:
    return Message(
        role="system" if message.role == "developer" else message.role,
        content=[_part(part) for part in message.content],
        reasoning=message.reasoning,
        tool_calls=[ToolCall(call.function.name, call.function.arguments, call.id) for call in message.tool_calls],
        tool_call_id=message.tool_call_id,
    )


def _part(part: TextPart | ImagePart) -> Part:
    """A picture leaves here as bytes, so nothing further on can take a client's text for a path."""
    if isinstance(part, TextPart):
        return part.text
    url = part.image_url.url
    if not (header := _DATA_URL.match(url)):
        raise DataError("a picture must be a data URL, data:image/png;base64,...: no URL is fetched and no file opened")
    try:
        # The format is told from the bytes. The extension only says that this is no video.
        return Media(base64.b64decode("".join(url[header.end() :].split()), validate=True), "png")
    except ValueError as error:
        raise DataError(f"a picture's data URL is not valid base64: {error}") from None
