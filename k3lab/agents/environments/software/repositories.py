"""Generated repositories: a small package in which one function is faulty or unwritten."""

from collections import defaultdict
from random import Random
from typing import Any, NamedTuple

FUNCTIONS, USED = 6, 3  # in a package, and in its report
HIDDEN_CASES = 30
UNWRITTEN = "raise NotImplementedError"


class Template(NamedTuple):
    """A function from a list of integers to another. K stands for a constant; a fault replaces a piece of the body."""

    module: str
    doc: str
    body: str
    faults: dict[str, str]


TEMPLATES = {
    "drop_small": Template(
        "filters", "The values of K or more.", "return [v for v in values if v >= K]", {">=": ">", "if v": "if abs(v)"}
    ),
    "drop_multiples": Template(
        "filters", "Without the multiples of K.", "return [v for v in values if v % K != 0]", {"!= 0": "== 1"}
    ),
    "drop_repeats": Template(
        "filters",
        "Without the values that equal the one just before them.",
        "return [v for i, v in enumerate(values) if i == 0 or v != values[i - 1]]",
        {"i == 0 or ": "", "v != values[i - 1]": "v not in values[:i]"},
    ),
    "trim": Template(
        "filters", "Without the first K values and the last one.", "return values[K:-1]", {":-1": ":", "K:": "K + 1:"}
    ),
    "window_sums": Template(
        "windows",
        "The sum of every run of K neighbours.",
        "return [sum(values[i : i + K]) for i in range(len(values) - K + 1)]",
        {" + 1)": ")", "i + K]": "i + K - 1]"},
    ),
    "differences": Template(
        "windows",
        "Each value from the second on, less the one before it.",
        "return [b - a for a, b in zip(values, values[1:])]",
        {"b - a": "a - b", "[1:]": "[2:]"},
    ),
    "running_peak": Template(
        "windows",
        "For each value, the largest up to and including it.",
        "peaks = []\n    for v in values:\n        peaks.append(max(v, peaks[-1]) if peaks else v)\n    return peaks",
        {"peaks[-1]": "peaks[0]", "else v": "else 0"},
    ),
    "clamp": Template(
        "scales",
        "Each value, held between -K and K.",
        "return [max(-K, min(v, K)) for v in values]",
        {"max(-K": "max(0", "min(v, K)": "v"},
    ),
    "round_down": Template(
        "scales",
        "Each value, rounded towards minus infinity to a multiple of K.",
        "return [v // K * K for v in values]",
        {"v // K": "int(v / K)", " * K": ""},
    ),
    "above_lowest": Template(
        "scales",
        "How far each value lies above the lowest.",
        "return [v - min(values) for v in values]",
        {"min(values)": "values[0]", "v - ": "v + "},
    ),
    "rotate": Template(
        "order",
        "With the first K values moved to the end.",
        "return values[K:] + values[:K]",
        {"values[K:] + values[:K]": "values[-K:] + values[:-K]", "[:K]": "[:K][::-1]"},
    ),
    "by_size": Template(
        "order",
        "Sorted by absolute value, largest first. Equals keep their order.",
        "return sorted(values, key=abs, reverse=True)",
        {"key=abs, ": "", ", reverse=True)": ")[::-1]"},
    ),
}


def draw_repository(random: Random) -> dict[str, Any]:
    """A problem's data. It draws again until the fault shows in the report and in the hidden tests."""
    while True:
        constants = {name: str(random.randint(2, 5)) for name in random.sample(list(TEMPLATES), FUNCTIONS)}
        used = list(constants)[:USED]
        faulty = random.choice(used)
        body = TEMPLATES[faulty].body
        bodies = [body.replace(*fault) for fault in TEMPLATES[faulty].faults.items()]
        correct = {name: _function(name, TEMPLATES[name].body, constant) for name, constant in constants.items()}
        broken = _function(faulty, random.choice([*bodies, UNWRITTEN]), constants[faulty])
        report = _report(used)
        right, wrong = (_load(*sources.values(), report) for sources in (correct, correct | {faulty: broken}))
        example, *cases = (_values(random) for _ in range(1 + HIDDEN_CASES))
        if UNWRITTEN in broken or all(
            any(wrong["report"](values) != right["report"](values) for values in some) for some in ([example], cases)
        ):
            break

    expected = f"report({example}) == {right['report'](example)}"
    issue = f"`{faulty}` is not written yet. Write it" if UNWRITTEN in broken else "Find the fault and repair it"
    path = f"series/{TEMPLATES[faulty].module}.py"
    return {
        "request": f"`python tests.py` fails: it expects {expected}. {issue}. Each function's docstring says what it "
        "must do, and hidden tests check them all.",
        "files": _files(correct | {faulty: broken}, used, expected),
        "fix": {"path": path, "old": broken, "new": correct[faulty]},
        "functions": {name: f"series.{TEMPLATES[name].module}.{name}" for name in correct}
        | {"report": "series.report.report"},
        "setup": "",
        "tests": [
            f"for values, result in {[(values, right[name](values)) for values in ([], [1], *cases)]}:\n"
            f"    assert {name}(values) == result"
            for name in (*correct, "report")
        ],
    }


def _function(name: str, body: str, constant: str) -> str:
    return f'def {name}(values):\n    """{TEMPLATES[name].doc}"""\n    {body}\n'.replace("K", constant)


def _report(used: list[str]) -> str:
    steps = "".join(f"    values = {name}(values)\n" for name in used)
    return f'def report(values):\n    """Applies {", then ".join(used)}."""\n{steps}    return values\n'


def _files(sources: dict[str, str], used: list[str], expected: str) -> dict[str, str]:
    modules = defaultdict(list)
    for name in sorted(sources):
        modules[f"series/{TEMPLATES[name].module}.py"].append(sources[name])
    imports = "".join(sorted(f"from series.{TEMPLATES[name].module} import {name}\n" for name in used))
    return {path: "\n\n".join(functions) for path, functions in modules.items()} | {
        "series/__init__.py": '"""Tools for series of integers."""\n',
        "series/report.py": f"{imports}\n\n{_report(used)}",
        "tests.py": f'from series.report import report\n\nassert {expected}\nprint("passed")\n',
    }


def _values(random: Random) -> list[int]:
    return [random.randint(-9, 9) for _ in range(random.randint(8, 14))]


def _load(*sources: str) -> dict[str, Any]:
    """Only ever the templates above."""
    names: dict[str, Any] = {}
    exec("\n".join(sources), names)
    return names
