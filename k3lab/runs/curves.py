"""`curves.png`: the losses, and a small panel for each other metric."""

import math
from pathlib import Path

from k3lab.runs.metrics import Row, latest

_MAX_PANELS = 12
_COLUMNS = 3
_COLOURS = {"train": "#2a78d6", "val": "#eb6834"}


def draw_curves(rows: list[Row], file: Path, title: str) -> None:
    from matplotlib.figure import Figure  # half a second that only a drawing should cost

    # train/loss and val/loss share a panel. Validation comes first, and per-layer detail is left to TensorBoard.
    panels: dict[str, list[str]] = {"loss": []}
    for name in sorted(latest(rows).keys() - {"step"}, key=lambda name: (_rank(name), name)):
        split, _, rest = name.partition("/")
        if not any(character.isdigit() for character in rest) or split in _COLOURS:
            panels.setdefault(rest if split in _COLOURS else name, []).append(name)
    shown = list(panels.items())[:_MAX_PANELS]

    columns = min(_COLUMNS, len(shown))
    height = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(4.2 * columns, 2.7 * height + 0.4), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", parse_math=False)
    figure.supxlabel("optimizer step", fontsize=9)
    for index, (label, names) in enumerate(shown, start=1):
        axes = figure.add_subplot(height, columns, index)
        for name in names:
            steps, values = zip(*((row["step"], row[name]) for row in rows if name in row), strict=True)
            colour = _COLOURS.get(name.partition("/")[0], _COLOURS["train"])
            axes.plot(steps, values, color=colour, label=name, marker="o" if len(steps) <= 30 else "", markersize=3)
        axes.set_title(names[0] if len(names) == 1 else label, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.25)
        if len(names) > 1:
            axes.legend(frameon=False, fontsize=8)

    partial = file.with_name(f".{file.name}.partial")
    figure.savefig(partial, format="png", dpi=110)
    partial.replace(file)


def _rank(name: str) -> int:
    return {"val": 0, "train": 1}.get(name.partition("/")[0], 2)
