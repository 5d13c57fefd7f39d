"""A trajectory as text to read, spelt from the very ids that were sampled and trained on."""

import re

from k3lab.datamodules import Tokenizer
from k3lab.datamodules.tokenizer import CLOSE, END_OF_MESSAGE, MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, OPEN, SEPARATOR
from k3lab.rl.trajectories import Group, Trajectory

_PICTURE = re.compile(f"{re.escape(MEDIA_BEGIN)}(.*?){re.escape(MEDIA_CONTENT)}.*?{re.escape(MEDIA_END)}")
_SPELLINGS = {OPEN: "<", CLOSE: "</", SEPARATOR: ">", END_OF_MESSAGE: "\n"}


def transcript(group: Group, member: Trajectory, tokenizer: Tokenizer, outcome: str) -> str:
    heading = f"=== {group.problem.id}, {group.effort} effort, {group.length(member)} tokens: {outcome}"
    contexts = [_readable(tokenizer.decode(segment.sequence.ids)) for segment in member.segments]
    return heading + "\n" + "\n--- a new context\n".join(contexts) + "\n"


def _readable(text: str) -> str:
    text = _PICTURE.sub(r"[\1]", text)
    for token, spelling in _SPELLINGS.items():
        text = text.replace(token, spelling)
    return "".join(letter if letter.isprintable() or letter in "\n\t" else "\ufffd" for letter in text).rstrip()
