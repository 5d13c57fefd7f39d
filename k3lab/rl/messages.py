"""Messages in JSON's types, pictures included: the form of OpenAI's chat completions."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from k3lab.datamodules.samples import Media, Message, Part, ToolCall


def to_plain(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in message.tool_calls
    ]
    plain = {
        "role": message.role,
        "content": [plain_part(part) for part in message.content],
        "reasoning_content": message.reasoning,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
        "weight": None if message.weight else 0,
    }
    return {name: value for name, value in plain.items() if value is not None}


def from_plain(plain: Mapping[str, Any]) -> Message:
    """Undoes `to_plain`."""
    calls = [
        ToolCall(call["function"]["name"], json.loads(call["function"]["arguments"]), call["id"])
        for call in plain.get("tool_calls", ())
    ]
    content, reasoning = [_part(part) for part in plain["content"]], plain.get("reasoning_content")
    return Message(plain["role"], content, reasoning, tuple(calls), plain.get("tool_call_id"), plain.get("weight", 1))


def plain_part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


def data_url(media: Media) -> str:
    kind = "video" if media.is_video else "image"
    return f"data:{kind}/{media.extension.replace('jpg', 'jpeg')};base64,{base64.b64encode(media.data).decode()}"


def _part(plain: Mapping[str, Any]) -> Part:
    if plain["type"] == "text":
        return plain["text"]
    kind, _, data = plain["image_url"]["url"].partition(";base64,")
    return Media(base64.b64decode(data), kind.partition("/")[2])
