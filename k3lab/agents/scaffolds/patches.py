"""Patches that find their place by context, since models count lines badly."""

import re
from collections.abc import Callable

from k3lab.agents.tools import ToolError

_HEADING = re.compile(r"^\*\*\* (Add|Update|Delete) File: *(.+?) *$\n?", re.MULTILINE)
_ENVELOPE = re.compile(r"^\*\*\* (?:Begin Patch|End Patch|End of File) *$\n?", re.MULTILINE)


def apply_patch(patch: str, read: Callable[[str], str]) -> dict[str, str | None]:
    """Each file's new text, or None where it is deleted. Nothing is written, so a bad patch changes nothing."""
    before, *pieces = _HEADING.split(_ENVELOPE.sub("", patch))
    if before.strip() or not pieces:
        raise ToolError("a patch begins with *** Add File: PATH, *** Update File: PATH or *** Delete File: PATH")
    files: dict[str, str | None] = {}
    for verb, path, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if verb == "Add":
            files[path] = _added(path, _lines(body.rstrip("\n")))
        elif (text := files[path] if path in files else read(path)) is None:
            raise ToolError(f"the patch has already deleted {path}")
        else:
            files[path] = _updated(path, text, body) if verb == "Update" else None
    return files


def adding(path: str, text: str) -> str:
    return "\n".join([f"*** Add File: {path}", *(f"+{line}" for line in _lines(text))])


def replacing(path: str, old: str, new: str) -> str:
    changes = [*(f"-{line}" for line in _lines(old)), *(f"+{line}" for line in _lines(new))]
    return "\n".join([f"*** Update File: {path}", "@@", *changes])


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _added(path: str, lines: list[str]) -> str:
    if not all(line.startswith("+") for line in lines):
        raise ToolError(f"each line of the new file {path} must begin with +")
    return "".join(f"{line[1:]}\n" for line in lines)


def _updated(path: str, text: str, body: str) -> str:
    lines = _lines(text)
    hunks = [_lines(hunk.rstrip("\n")) for hunk in re.split(r"^@@.*$\n?", body, flags=re.MULTILINE) if hunk.strip()]
    if not hunks:
        raise ToolError(f"the update of {path} has no hunk")
    for number, hunk in enumerate(hunks, 1):
        if any(line[:1] not in " -+" for line in hunk):  # An empty line passes: it is a kept one that lost its space.
            raise ToolError(f"each line of hunk {number} of {path} must begin with a space, - or +")
        old = [line[1:] for line in hunk if not line.startswith("+")]
        places = [start for start in range(len(lines) + 1) if lines[start : start + len(old)] == old]
        if len(places) != 1:
            raise ToolError(f"hunk {number} must fit one place in {path}, and fits {len(places)}")
        lines[places[0] : places[0] + len(old)] = [line[1:] for line in hunk if not line.startswith("-")]
    return "".join(f"{line}\n" for line in lines)
