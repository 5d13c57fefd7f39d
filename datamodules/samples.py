"""What a sample means: text, pictures and videos in order, or a conversation. To and from a shard's files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from k3lab.datamodules.errors import DataError
from k3lab.datamodules.shards import Record

IMAGE_EXTENSIONS = frozenset({"jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "mpo", "ppm", "pgm"})
VIDEO_EXTENSIONS = frozenset({"mp4", "m4v", "mov", "mkv", "webm", "avi"})
ROLES = ("system", "user", "assistant", "tool")
EFFORTS = ("low", "high", "max")
_MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS


@dataclass(frozen=True, slots=True)
class Media:
    """A picture or a video, as the bytes of its file."""

    data: bytes = field(repr=False)
    extension: str  # lower case, without the dot

    @property
    def is_video(self) -> bool:
        return self.extension in VIDEO_EXTENSIONS

    def __reduce__(self) -> tuple[Any, ...]:  # several times faster than a dataclass's own
        return Media, (self.data, self.extension)


Part = str | Media


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Sequence[Part] = ()
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    weight: int = 1  # 0 makes an assistant's message context only, as in OpenAI's fine-tuning files

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise DataError(f"a message's role must be one of {', '.join(ROLES)}, got {self.role!r}")
        if self.weight not in (0, 1):
            raise DataError(f"a message's weight must be 0 or 1, got {str(self.weight)[:100]}")

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.weight == 1


@dataclass(frozen=True, slots=True)
class Sample:
    """A document (`parts`) or a conversation (`messages`). A captioned picture is the document `[Media, str]`.

    Attributes:
        tools: The conversation's tool declarations, in the OpenAI form.
        effort: The thinking effort. Without one, a conversation thinks at `max` if any message has reasoning.
        metadata: The sample's `.json` file.
    """

    parts: Sequence[Part] = ()
    messages: Sequence[Message] = ()
    tools: Sequence[dict[str, Any]] = ()
    effort: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.effort is not None and self.effort not in EFFORTS:
            raise DataError(f"effort must be one of {', '.join(EFFORTS)}, got {self.effort!r}")
        if self.messages:
            if not any(message.is_target for message in self.messages):
                raise DataError("the conversation has no assistant message to learn from")
        elif not any(isinstance(part, str) and part.strip() for part in self.parts):
            raise DataError("its text is empty")

    @property
    def media(self) -> list[Media]:
        parts = [*self.parts, *(part for message in self.messages for part in message.content)]
        return [part for part in parts if isinstance(part, Media)]

    @property
    def caption(self) -> str | None:
        """The text, if this is one picture or video followed by its caption."""
        match self.parts:
            case [Media(), str(text)]:
                return text
        return None

    def to_files(self) -> dict[str, bytes]:
        """Bytes by extension, for `ShardWriter.write`."""
        files: dict[str, bytes] = {}
        match self.parts:
            case _ if self.messages:
                messages = [_write_message(message, files) for message in self.messages]
                files["chat.json"] = _dump({"messages": messages, "tools": list(self.tools), "effort": self.effort})
            case [str(text)]:
                files["txt"] = text.encode()
            case [Media() as media, str(text)] if media.extension in _MEDIA_EXTENSIONS:
                files |= {media.extension: media.data, "txt": text.encode()}
            case _:
                files["doc.json"] = _dump({"content": _write_content(self.parts, files)})
        if self.metadata:
            files["json"] = _dump(self.metadata)
        return files

    @classmethod
    def from_record(cls, record: Record, text: str | None = None, turn: int = 0) -> Self:
        """Raises DataError with the reason for a bad sample. `text` is as in `Source`; `turn` picks from a list."""
        if record.problem:
            raise DataError(record.problem)
        files = record.files
        metadata = _load(files, "json") if "json" in files else {}
        metadata = metadata if isinstance(metadata, dict) else {}
        if "doc.json" in files:
            content = _expect(_load(files, "doc.json"), dict, "doc.json").get("content")
            return cls(_read_content(content, files), metadata=metadata)
        if "chat.json" in files:
            return cls.from_chat(_load(files, "chat.json"), files, metadata)
        if text is None and "messages" in metadata and "txt" not in files:
            return cls.from_chat(metadata, files)
        kinds = {extension: extension.rpartition(".")[2] for extension in files}
        media = [Media(files[extension], kind) for extension, kind in kinds.items() if kind in _MEDIA_EXTENSIONS]
        found = _find_text(files, metadata, text, turn)
        return cls([*media, found.strip() if media else found], metadata=metadata)

    @classmethod
    def from_chat(cls, chat: Any, files: Mapping[str, bytes], metadata: dict[str, Any] | None = None) -> Self:
        """From the OpenAI form. A picture is the part `{"type": "image", "file": NAME}`, with NAME in `files`."""
        messages = _expect(_expect(chat, dict, "a conversation").get("messages"), list, "messages")
        return cls(
            messages=[_read_message(message, files) for message in messages],
            tools=[_expect(tool, dict, "a tool") for tool in _expect(chat.get("tools") or [], list, "tools")],
            effort=chat.get("effort") or chat.get("reasoning_effort"),
            metadata=metadata or {},
        )


def _find_text(files: Mapping[str, bytes], metadata: dict[str, Any], where: str | None, turn: int) -> str:
    defaults = ["txt", "json.caption", "json.text", *(extension for extension in files if extension.endswith(".txt"))]
    for place in [where] if where else defaults:
        if place.lower() in files:
            return _decode(files, place.lower())
        value: Any = {"json": metadata}
        for step in place.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        if isinstance(value, list) and value:
            value = value[turn % len(value)]
        if value is not None:
            return _expect(value, str, place)
    held = ", ".join([*files, *(f"json.{key}" for key in list(metadata)[:20])])
    hint = "" if where else "; a source's `text` setting names another place"
    raise DataError(f"it has no {where or 'text'}, only {held}{hint}")


def _read_content(content: Any, files: Mapping[str, bytes]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    parts: list[Part] = []
    for part in _expect(content or [], list, "content"):
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                parts.append(text)
            case {"type": "image" | "video", "file": str(name)} if name in files:
                parts.append(Media(files[name], name.rpartition(".")[2].lower()))
            case _:
                raise DataError(f"a content part is neither text nor a file of the sample: {str(part)[:100]}")
    return parts


def _read_message(message: Any, files: Mapping[str, bytes]) -> Message:
    role = _expect(message, dict, "a message").get("role")
    reasoning = message.get("reasoning_content")
    call_id = message.get("tool_call_id")
    return Message(
        role="system" if role == "developer" else role,
        content=_read_content(message.get("content"), files),
        reasoning=None if reasoning is None else _expect(reasoning, str, "reasoning_content"),
        tool_calls=[_read_call(call) for call in _expect(message.get("tool_calls") or [], list, "tool_calls")],
        tool_call_id=None if call_id is None else str(call_id),
        weight=1 if message.get("weight") is None else message["weight"],
    )


def _read_call(call: Any) -> ToolCall:
    function = _expect(_expect(call, dict, "a tool call").get("function", call), dict, "a tool call's function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parse(arguments, "a tool call's arguments")
    return ToolCall(
        name=_expect(function.get("name"), str, "a tool call's name"),
        arguments=_expect(arguments, dict, "a tool call's arguments"),
        id=None if call.get("id") is None else str(call["id"]),
    )


def _write_content(parts: Sequence[Part], files: dict[str, bytes]) -> list[dict[str, str]]:
    content = []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            name = f"{len(files)}.{part.extension}"
            files[name] = part.data
            content.append({"type": "video" if part.is_video else "image", "file": name})
    return content


def _write_message(message: Message, files: dict[str, bytes]) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    written = {
        "role": message.role,
        "content": _write_content(message.content, files),
        "reasoning_content": message.reasoning,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
        "weight": None if message.weight else 0,
    }
    return {name: value for name, value in written.items() if value is not None}


def _expect(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        expected = {"dict": "an object", "list": "a list", "str": "text"}[kind.__name__]
        raise DataError(f"{what} must be {expected}, got {str(value)[:100]}")
    return value


def _decode(files: Mapping[str, bytes], extension: str) -> str:
    data = files[extension]
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise DataError(f"its .{extension} is not UTF-8 text (byte {error.start})") from None


def _load(files: Mapping[str, bytes], extension: str) -> Any:
    return _parse(_decode(files, extension), f"its .{extension}")


def _parse(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} is not valid JSON: {error}") from None


def _dump(value: Any) -> bytes:
    return json.dumps(value).encode()
