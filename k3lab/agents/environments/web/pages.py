"""A page that is asked for: a widget and a look, as a request in words and as the reference that meets it."""

from itertools import product
from random import Random

from k3lab.agents.environments.web.widgets import WIDGETS

FILE = "index.html"
WIDTH, HEIGHT = 400, 300  # Of the window.

_TITLES = ("Workshop", "Pantry", "Harbour", "Studio", "Garden", "Library", "Market", "Station")
_PALE = ("khaki", "lightblue", "palegreen", "pink", "plum", "silver")
_DARK = ("navy", "maroon", "teal", "indigo", "darkgreen", "chocolate")
_MARGINS = {"at the left": "{0}px", "in the middle": "{0}px auto", "at the right": "{0}px {0}px {0}px auto"}


class Page:
    """The same for the same arguments."""

    def __init__(self, widget: str, seed: int) -> None:
        random = Random(seed)
        self.widget, self.title = WIDGETS[widget](random), random.choice(_TITLES)
        self.background, self.accent = random.choice(_PALE), random.choice(_DARK)
        self.width, self.height = random.randrange(160, 301, 20), random.randrange(28, 41, 4)
        self.gap, self.place = random.randrange(4, 17, 4), random.choice(list(_MARGINS))
        rest = [("p", "out"), *product(["input"], self.widget.inputs), *product(["button"], self.widget.buttons)]
        self.elements = [("h1", "title"), *random.sample(rest, len(rest))]  # Each one's tag and id, from the top.

    @property
    def ids(self) -> list[str]:
        return [name for _, name in self.elements]

    @property
    def request(self) -> str:
        edges = "the top" if self.place == "in the middle" else "the top and from that side"
        return (
            f"Build {FILE}, for a window of {WIDTH} by {HEIGHT} px with no network.\n"
            f"Its elements, from the top: {', '.join(f'{tag}#{name}' for tag, name in self.elements)}. "
            f"title says {self.title}, and each button says its id.\n"
            f"{self.widget.behaviour}\n"
            f"The elements form a column {self.place}, {self.gap} px from each other and from {edges}. Each is "
            f"{self.width} by {self.height} px, with no border and with centred 16 px sans-serif text of normal "
            f"weight. The page is {self.background}, buttons are white on {self.accent}, and the other elements "
            "black on white."
        )

    @property
    def reference(self) -> str:
        labels = {name: name for name in self.widget.buttons} | {"title": self.title}
        body = "\n".join(
            f'<{tag} id="{name}">' + ("" if tag == "input" else f"{labels.get(name, '')}</{tag}>")
            for tag, name in self.elements
        )
        return f"""\
<!doctype html>
<style>
body {{ margin: 0; background: {self.background}; }}
h1, p, input, button {{
  display: block; width: {self.width}px; height: {self.height}px; margin: {_MARGINS[self.place].format(self.gap)};
  padding: 0; border: 0; font: 16px/{self.height}px sans-serif; text-align: center; color: black; background: white;
}}
button {{ color: white; background: {self.accent}; }}
</style>
{body}
<script>
const $ = id => document.getElementById(id);
{self.widget.script}
</script>
"""
