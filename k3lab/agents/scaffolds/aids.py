"""A scaffold's tools that need no sandbox: memory, skills and subagents. The docstrings are what the model reads."""

from k3lab.agents.scaffolds.config import Scaffold
from k3lab.agents.tools import Tool, ToolError, tool, tools_of


class Aids:
    """Notes last for one episode. Any longer, and the members of a group would not face the same problem."""

    def __init__(self, scaffold: Scaffold) -> None:
        self.scaffold = scaffold
        self.notes = list(scaffold.memory.notes) if scaffold.memory else []
        self._request: str | None = None

    def tools(self) -> list[Tool]:
        scaffold = self.scaffold
        offered = {"remember": scaffold.memory, "load_skill": scaffold.skills, "delegate": scaffold.subagents}
        return [found for found in tools_of(self) if offered[found.name]]

    def sections(self) -> list[str]:
        """Of the system prompt."""
        skills = [f"{name}: {skill.when}" for name, skill in self.scaffold.skills.items()]
        lists = {"Skills that you can load:": skills, "Your notes:": self.notes}
        return ["\n- ".join([heading, *items]) for heading, items in lists.items() if items]

    def take_request(self) -> str | None:
        """What the latest call asked of a subagent."""
        request, self._request = self._request, None
        return request

    @tool
    def remember(self, note: str) -> str:
        """Keep a short note. Notes outlast your history."""
        assert self.scaffold.memory
        size = self.scaffold.memory.size
        if len(note) > size:
            raise ToolError(f"a note may have at most {size} characters")
        self.notes.append(note)
        while sum(map(len, self.notes)) > size:
            del self.notes[0]
        return "Noted."

    @tool
    def load_skill(self, name: str) -> str:
        """Read a skill's instructions."""
        if name not in self.scaffold.skills:
            raise ToolError(f"the skills are {', '.join(self.scaffold.skills)}")
        return self.scaffold.skills[name].text

    @tool
    def delegate(self, request: str) -> str:
        """Hand a job to a subagent. It has your tools and files, sees only the request, and reports back."""
        self._request = request
        return ""
