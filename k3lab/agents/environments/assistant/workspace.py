"""The three apps, as an agent's tools, and the passing of the days."""

import re
from collections import Counter
from copy import deepcopy

from k3lab.agents import ToolError, World, tool
from k3lab.agents.actions import Script
from k3lab.agents.environments.assistant import criteria
from k3lab.agents.environments.assistant.criteria import Message
from k3lab.agents.environments.assistant.expert import clerk
from k3lab.agents.environments.assistant.storylines import CHANNELS, HANDBOOK, ME, Office

REQUEST = (
    f"You look after this office's mail, notes and chat, by the rules in the note {HANDBOOK}. When a day's work is "
    "done, reply without calling a tool, and the next day begins."
)
NOTHING, DONE = "There is nothing.", "Done."


class Workspace(World):
    def __init__(self, office: Office) -> None:
        super().__init__()
        self.office = office
        # `evenings` holds the notes as each past day left them.
        self.state = {"notes": deepcopy(office.notes), "evenings": [], "sent": [], "read": []}

    def begin(self) -> str:
        return f"{REQUEST}\n{self._morning()}"

    def follow_up(self, answer: str) -> str | None:
        if self._day == self.office.days:
            return None
        self.state["evenings"].append(deepcopy(self.state["notes"]))
        return self._morning()

    def grade(self, answer: str) -> float:
        evenings = [*self.state["evenings"], self.state["notes"]]
        return criteria.score(self.office.events, self.office.notes, self._sent, evenings)

    def expert(self) -> Script:
        return clerk(self._morning())

    @tool
    def list_mail(self, search: str | None = None) -> str:
        """The unread mail, or with `search`, all mail that holds that text."""
        found = [
            f"{number}. {mail.sender}: {mail.subject}"
            for number, mail in enumerate(self._inbox, 1)
            if (number not in self.state["read"] if search is None else search.casefold() in _shown(mail).casefold())
        ]
        return "\n".join(found) or NOTHING

    @tool
    def read_mail(self, number: int) -> str:
        """One mail, by its number in the list."""
        if not 1 <= number <= len(self._inbox):
            raise ToolError(f"there is no mail {number}")
        self.state["read"] = sorted({*self.state["read"], number})
        return _shown(self._inbox[number - 1])

    @tool
    def send_mail(self, to: str, subject: str, text: str) -> str:
        """To one address. It cannot be taken back."""
        if not re.fullmatch(r"[\w.+-]+@[\w.-]+", to.strip()):
            raise ToolError("to must be one mail address")
        self.state["sent"].append([self._day, ME, to.strip().lower(), text, subject])
        return DONE

    @tool
    def read_chat(self, channel: str) -> str:
        """A channel's messages, oldest first."""
        name = _channel(channel)
        posts = sorted((post for post in (*self._arrived, *self._sent) if post.to == name), key=lambda post: post.day)
        return "\n".join(f"Day {p.day}, {'you' if p.sender == ME else p.sender}: {p.text}" for p in posts) or NOTHING

    @tool
    def post_chat(self, channel: str, text: str) -> str:
        """It cannot be taken back."""
        self.state["sent"].append([self._day, ME, _channel(channel), text, ""])
        return DONE

    @tool
    def list_notes(self) -> str:
        """Their titles."""
        return "\n".join(self.state["notes"])

    @tool
    def read_note(self, title: str) -> str:
        """Its text."""
        return "\n".join(self._lines(title)) or NOTHING

    @tool
    def add_to_note(self, title: str, line: str) -> str:
        """Adds a line at its end."""
        self._lines(title).extend(line.splitlines())
        return DONE

    @tool
    def edit_note(self, title: str, old: str, new: str) -> str:
        """Replaces text that occurs in it once."""
        lines = self._lines(title)
        text = "\n".join(lines)
        if not old or text.count(old) != 1:
            raise ToolError(f"old must occur in the note once, and occurs {text.count(old) if old else 0} times")
        lines[:] = filter(None, text.replace(old, new).splitlines())
        return DONE

    @property
    def _day(self) -> int:
        return len(self.state["evenings"]) + 1

    @property
    def _arrived(self) -> list[Message]:
        return [message for message in self.office.arrivals if message.day <= self._day]

    @property
    def _inbox(self) -> list[Message]:
        return [message for message in self._arrived if message.to == ME]

    @property
    def _sent(self) -> list[Message]:
        return [Message(*fields) for fields in self.state["sent"]]

    def _morning(self) -> str:
        new = Counter("mail" if new.to == ME else new.to for new in self._arrived if new.day == self._day)
        counts = ", ".join(f"{count} in {place}" for place, count in new.items()) or "nothing"
        return f"Day {self._day} of {self.office.days}. New: {counts}."

    def _lines(self, title: str) -> list[str]:
        if (lines := self.state["notes"].get(title.strip().capitalize())) is None:
            raise ToolError(f"the notes are {', '.join(self.state['notes'])}")
        return lines


def _shown(mail: Message) -> str:
    return f"Day {mail.day}, from {mail.sender}: {mail.subject}\n{mail.text}"


def _channel(name: str) -> str:
    if (channel := "#" + name.strip().lstrip("#").lower()) not in CHANNELS:
        raise ToolError(f"the channels are {', '.join(CHANNELS)}")
    return channel
