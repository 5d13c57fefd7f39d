"""A page of headings, paragraphs, tables and pictures, written as Markdown or as HTML that needs no other file."""

import base64
import html
import re
from dataclasses import dataclass
from pathlib import Path

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.6rem; line-height: 1.25 } h2 { font-size: 1.2rem; margin-top: 2.2rem }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: left } th { border-color: #1c1c1c }
img { max-width: 100% } figure { display: inline-block; margin: .5rem 0; vertical-align: top }
figure.small { width: 19rem; margin-right: 1rem } figcaption { font-size: .9rem; color: #555 }
blockquote { margin: 1rem 0; padding: .7rem 1rem; border-left: 4px solid #0072b2; background: #f1f7fb }
pre { overflow-x: auto; padding: .7rem; background: #f5f5f5 }
"""


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2

    def markdown(self) -> str:
        return f"{'#' * self.level} {_plain(self.text)}"

    def html(self, folder: Path) -> str:
        return f"<h{self.level}>{html.escape(self.text)}</h{self.level}>"


@dataclass(frozen=True)
class Paragraph:
    text: str
    quoted: bool = False

    def markdown(self) -> str:
        return "> " * self.quoted + _plain(self.text)

    def html(self, folder: Path) -> str:
        tag = "blockquote" if self.quoted else "p"
        return f"<{tag}>{html.escape(self.text)}</{tag}>"


@dataclass(frozen=True)
class Bullets:
    items: list[str]

    def markdown(self) -> str:
        return "\n".join(f"- {_plain(item)}" for item in self.items)

    def html(self, folder: Path) -> str:
        return "<ul>" + "".join(f"<li>{html.escape(item)}</li>" for item in self.items) + "</ul>"


@dataclass(frozen=True)
class Command:
    text: str

    def markdown(self) -> str:
        return "\n".join(f"    {line}" for line in self.text.splitlines())

    def html(self, folder: Path) -> str:
        return f"<pre>{html.escape(self.text)}</pre>"


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (self.header, *self.rows))

    def markdown(self) -> str:
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join(f"| {' | '.join(map(_plain, row))} |" for row in rows)

    def html(self, folder: Path) -> str:
        def line(tag: str, row: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

        lines = [line("th", self.header), *(line("td", row) for row in self.rows)]
        return '<div class="wide"><table>' + "\n".join(lines) + "</table></div>"


@dataclass(frozen=True)
class Picture:
    path: str  # A PNG, from the page's folder.
    caption: str
    small: bool = False

    def markdown(self) -> str:
        return f"![{_plain(self.caption)}]({self.path})\n\n{_plain(self.caption)}"

    def html(self, folder: Path) -> str:
        content, caption = base64.b64encode((folder / self.path).read_bytes()).decode(), html.escape(self.caption)
        image = f'<img alt="{caption}" src="data:image/png;base64,{content}">'
        return f'<figure class="{"small" * self.small}">{image}<figcaption>{caption}</figcaption></figure>'


Block = Heading | Paragraph | Bullets | Command | Table | Picture


def to_markdown(blocks: list[Block]) -> str:
    return "\n\n".join(block.markdown() for block in blocks) + "\n"


def to_html(blocks: list[Block], title: str, folder: Path) -> str:
    head = (
        f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{html.escape(title)}</title>'
    )
    body = "\n".join(block.html(folder) for block in blocks)
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head>\n<body>\n{body}\n</body></html>\n'
    )


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\|*<`]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
