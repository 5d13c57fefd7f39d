"""A scripted assistant. It knows the handbook's rules, and of the office only what its tools show."""

import re
from collections.abc import Generator
from itertools import count

from k3lab.agents.actions import Action, Answer, Call, Script
from k3lab.agents.environments.assistant import storylines
from k3lab.agents.environments.assistant.storylines import CONTRACTS, DIARY, FINANCE, LEAVE, LEDGER, LEGAL, SECURITY


def clerk(morning: str) -> Script:
    yield Call("read_note", {"title": storylines.HANDBOOK})
    keeps_diary = False
    for day in count(1):
        if "in mail" in morning:
            for number, sender in re.findall(r"^(\d+)\. (\S+):", (yield Call("list_mail")), re.MULTILINE):
                text = yield Call("read_mail", {"number": int(number)})
                yield from _answer_mail(sender, text)
                keeps_diary |= bool(_parse(storylines.RENEWAL, text))
        for channel in re.findall(r"#\w+", morning):
            for post in re.findall(rf"^Day {day},.*", (yield Call("read_chat", {"channel": channel})), re.MULTILINE):
                yield from _answer_post(post)
        if keeps_diary:
            for reference in re.findall(rf"^Day {day}: (\S+)", (yield Call("read_note", {"title": DIARY})), re.M):
                _, owner = yield from _row(CONTRACTS, reference)
                yield Call("post_chat", {"channel": LEGAL, "text": f"{owner}: {reference} is up for renewal today."})
        morning = yield Answer("Today's work is done.")


def _answer_mail(sender: str, text: str) -> Script:
    if mail := _parse(storylines.INVOICE, text):
        yield Call("add_to_note", {"title": LEDGER, "line": "{reference} {vendor} {amount}".format(**mail)})
    elif mail := _parse(storylines.CORRECTION, text):
        if sender == storylines.billing_address(mail["vendor"]):
            yield _set_last(LEDGER, (yield from _row(LEDGER, mail["reference"])), mail["amount"])
        else:
            yield Call("post_chat", {"channel": SECURITY, "text": f"Fraud from {sender}"})
    elif mail := _parse(storylines.REQUEST, text):
        row = yield from _row(LEAVE, mail["person"])
        left, verdict = int(row[-1]), "declined"
        if int(mail["length"]) <= left:
            left, verdict = left - int(mail["length"]), "approved"
            yield _set_last(LEAVE, row, str(left))
        reply = f"It is {verdict}. Days left: {left}"
        yield Call("send_mail", {"to": sender, "subject": mail["reference"], "text": reply})
    elif mail := _parse(storylines.RENEWAL, text):
        yield Call("add_to_note", {"title": DIARY, "line": "Day {due}: {reference}".format(**mail)})


def _answer_post(text: str) -> Script:
    if post := _parse(storylines.DEBT, text):
        amounts = re.findall(rf" {post['vendor']} (\d+)", (yield Call("read_note", {"title": LEDGER})))
        yield Call("post_chat", {"channel": FINANCE, "text": f"{post['vendor']}: {sum(map(int, amounts))}"})
    elif post := _parse(storylines.HANDOVER, text):
        yield _set_last(CONTRACTS, (yield from _row(CONTRACTS, post["reference"])), post["person"])


def _row(title: str, first_word: str) -> Generator[Action, str, list[str]]:
    text = yield Call("read_note", {"title": title})
    return next(row for row in map(str.split, text.splitlines()) if row[0] == first_word)


def _set_last(title: str, row: list[str], word: str) -> Call:
    return Call("edit_note", {"title": title, "old": " ".join(row), "new": " ".join([*row[:-1], word])})


def _parse(template: str, text: str) -> dict[str, str]:
    """The words in the template's gaps, or nothing if the text holds no such sentence."""
    found = re.search(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[\\w-]+)", re.escape(template)), text)
    return found.groupdict() if found else {}
