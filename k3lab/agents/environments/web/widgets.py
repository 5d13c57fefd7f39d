"""What a page is to do: each widget's parts, its behaviour in words and in JavaScript, and random ways to use it."""

import json
from abc import ABC, abstractmethod
from random import Random

WORDS = ("apple", "brick", "cloud", "daisy", "eagle", "flute", "grape", "honey", "ivory", "jelly", "kayak", "lemon")
STEPS = 6  # Of a trial.


class Widget(ABC):
    """It shows its state in the element `out`. The first steps of every trial change that.

    Attributes:
        inputs: The ids of its text fields.
        buttons: The ids of its buttons, which are their labels too.
        script: In it, `$` finds an element by its id.
    """

    inputs: tuple[str, ...] = ()
    buttons: tuple[str, ...] = ()
    behaviour: str
    script: str

    @abstractmethod
    def __init__(self, random: Random) -> None: ...

    @abstractmethod
    def trial(self, random: Random) -> list[str]:
        """Steps, each `click ID` or `type ID TEXT`."""


class Counter(Widget):
    buttons = ("plus", "minus", "reset")

    def __init__(self, random: Random) -> None:
        start, step = random.randint(0, 9), random.randint(2, 9)
        most = start + step + random.randint(1, step)
        self.behaviour = (
            f"out shows a number, at first {start}. plus adds {step}, but stops at {most}. minus takes {step} away, "
            f"but stops at 0. reset brings back {start}."
        )
        self.script = f"""\
let n = {start};
const show = value => $("out").textContent = n = value;
$("plus").onclick = () => show(Math.min(n + {step}, {most}));
$("minus").onclick = () => show(Math.max(n - {step}, 0));
$("reset").onclick = () => show({start});
show(n);"""

    def trial(self, random: Random) -> list[str]:
        return [f"click {name}" for name in ("plus", *random.choices(self.buttons, (3, 4, 1), k=STEPS - 1))]


class Carousel(Widget):
    buttons = ("next", "back")

    def __init__(self, random: Random) -> None:
        words, wraps = random.sample(WORDS, 3), random.random() < 0.5
        self.behaviour = (
            f"out shows one of {', '.join(words)}, at first {words[0]}. next and back move through them in that "
            f"order, and {'wrap around' if wraps else 'stop'} at either end."
        )
        moved = "(at + by + 3) % 3" if wraps else "Math.min(Math.max(at + by, 0), 2)"
        self.script = f"""\
const words = {json.dumps(words)};
let at = 0;
const move = by => $("out").textContent = words[at = {moved}];
$("next").onclick = () => move(1);
$("back").onclick = () => move(-1);
move(0);"""

    def trial(self, random: Random) -> list[str]:
        return [f"click {name}" for name in ("next", *random.choices(self.buttons, k=STEPS - 1))]


class Calculator(Widget):
    inputs, buttons = ("a", "b"), ("go",)

    def __init__(self, random: Random) -> None:
        formula = f"{random.randint(2, 9)} * a {random.choice('+-*')} b"
        complaint = random.choice(["invalid", "error", "sorry"])
        self.behaviour = (
            f"out shows 0 at first. go makes it show {formula}, or '{complaint}' if a field is empty or is no number."
        )
        self.script = f"""\
const read = id => $(id).value.trim() ? Number($(id).value) : NaN;
$("go").onclick = () => {{
  const a = read("a"), b = read("b"), result = {formula};
  $("out").textContent = isNaN(result) ? "{complaint}" : result;
}};
$("out").textContent = 0;"""

    def trial(self, random: Random) -> list[str]:
        a, b = random.randint(10, 99), random.randint(1, 9)
        then = random.choice(["", random.choice(WORDS), random.randint(-99, -1)])
        return [f"type a {a}", f"type b {b}", "click go", f"type {random.choice(self.inputs)} {then}", "click go"]


class Basket(Widget):
    inputs, buttons = ("item",), ("add", "undo")

    def __init__(self, random: Random) -> None:
        separator, is_sorted = random.choice([", ", " + ", " / "]), random.random() < 0.5
        self.behaviour = (
            "add empties item, and puts its text on a list unless it is empty or on the list already. undo removes the "
            f"newest entry. out shows the list, {'sorted' if is_sorted else 'oldest first'} and joined by "
            f"'{separator}', or 'empty'."
        )
        self.script = f"""\
const items = [];
const show = () => $("out").textContent = items{".toSorted()" * is_sorted}.join("{separator}") || "empty";
$("add").onclick = () => {{
  const text = $("item").value;
  if (text && !items.includes(text)) items.push(text);
  $("item").value = "";
  show();
}};
$("undo").onclick = () => {{ items.pop(); show(); }};
show();"""

    def trial(self, random: Random) -> list[str]:
        first, second = ([f"type item {word}", "click add"] for word in random.sample(WORDS, 2))
        return [*first, *second, *random.choice([first, ["click add", "click undo"], ["click undo"] * 2])]


class Filter(Widget):
    inputs = ("query",)

    def __init__(self, random: Random) -> None:
        self.words, begins = random.sample(WORDS, 4), random.random() < 0.5
        self.behaviour = (
            f"As one types in query, out shows how many of {', '.join(self.words)} "
            f"{'begin with' if begins else 'contain'} its text, whatever the case. At first that is 4."
        )
        self.script = f"""\
const words = {json.dumps(self.words)};
const fits = word => word.{"startsWith" if begins else "includes"}($("query").value.toLowerCase());
$("query").oninput = () => $("out").textContent = words.filter(fits).length;
$("query").oninput();"""

    def trial(self, random: Random) -> list[str]:
        first, second, third = random.sample(self.words, 3)
        rest = [second[:2].upper(), third[2:], random.choice("aelry"), random.choice(["", random.choice(WORDS)])]
        return [f"type query {text}" for text in (first[:3], *random.sample(rest, len(rest)))]


WIDGETS: dict[str, type[Widget]] = {
    widget.__name__.lower(): widget for widget in (Counter, Carousel, Calculator, Basket, Filter)
}
