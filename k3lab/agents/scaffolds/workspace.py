"""What a scaffold's tools can do in a sandbox. The docstrings are what the model reads."""

import re
import shlex

from k3lab.agents.sandboxes import Result, Sandbox
from k3lab.agents.scaffolds.patches import apply_patch
from k3lab.agents.tools import Output, ToolError, as_parts, tool
from k3lab.agents.world import World

_FAILURE = re.compile(r"^\[(exit status \d+|killed: it ran out of \w+)\]\Z", re.MULTILINE)


class Workspace:
    def __init__(self, world: World) -> None:
        self._world = world

    @property
    def sandbox(self) -> Sandbox:
        return self._world.sandbox

    @tool
    def run(self, command: str) -> Output:
        """Run a bash command in the workspace. Files last from one command to the next; variables and cd do not."""
        return [describe(self.sandbox.run(command)), *as_parts(self._world.after_command())]

    @tool
    def read(self, path: str, first_line: int = 1, lines: int | None = None) -> str:
        """Read a text file, or some of its lines."""
        if first_line < 1 or (lines is not None and lines < 1):
            raise ToolError("lines are counted from 1")
        text = self.sandbox.read(path).decode(errors="replace")
        return "".join(re.findall(r"[^\n]*\n|[^\n]+", text)[first_line - 1 :][:lines])

    @tool
    def write(self, path: str, text: str) -> str:
        """Create a file, or replace all of it."""
        self.sandbox.write(path, text)
        return "Done."

    @tool
    def edit(self, path: str, old: str, new: str) -> str:
        """Replace a passage that occurs exactly once in a file."""
        text = self._text(path)
        if not old or text.count(old) != 1:
            raise ToolError(f"the passage must occur once in {path}, and occurs {text.count(old) if old else 0} times")
        return self.write(path, text.replace(old, new))

    @tool
    def search(self, pattern: str, path: str = ".") -> str:
        """List the lines that match an extended regular expression, in a file or under a folder."""
        result = self.sandbox.run(f"grep -rnIE -e {shlex.quote(pattern)} -- {shlex.quote(path)}")
        return "No line matches." if result.status == 1 else describe(result)

    @tool
    def patch(self, patch: str) -> str:
        """Change files, all or none. Each begins with a line `*** Add File: PATH`, `*** Update File: PATH` or
        `*** Delete File: PATH`. A new file's lines begin with +. An update has hunks that begin with a line @@, whose
        lines begin with a space (kept), - (removed) or + (added).
        """
        for path, text in apply_patch(patch, self._text).items():
            if text is not None:
                self.sandbox.write(path, text)
            elif not (result := self.sandbox.run(f"rm -- {shlex.quote(path)}")).ok:
                raise ToolError(result.stderr.strip())
        return "Done."

    @tool
    def editor(self, action: str, path: str, old: str = "", new: str = "") -> str:
        """Work on a file. The action is view, create (with the new text) or replace (the old passage by the new)."""
        match action:
            case "view":
                return self.read(path)
            case "create":
                return self.write(path, new)
            case "replace":
                return self.edit(path, old, new)
        raise ToolError("the action must be view, create or replace")

    def _text(self, path: str) -> str:
        try:
            return self.sandbox.read(path).decode()
        except UnicodeDecodeError:
            raise ToolError(f"{path} is not UTF-8 text") from None


def describe(result: Result) -> str:
    text = result.stdout + result.stderr
    if result.ok:
        return text
    cause = f"killed: it ran out of {result.exceeded}" if result.exceeded else f"exit status {result.status}"
    return text + "\n" * (text[-1:] not in ("", "\n")) + f"[{cause}]"


def has_failed(description: str) -> bool:
    return bool(_FAILURE.search(description))
