"""A user's programming problems, in HumanEval's layout or MBPP's. Their code is parsed here, and never run."""

import ast
import warnings
from typing import Any

from k3lab.agents.environments.records import Record, text_field
from k3lab.agents.environments.software.repositories import UNWRITTEN
from k3lab.datamodules.errors import DataError

FILE = "solution.py"


def parse_exercise(record: Record) -> dict[str, Any] | None:
    """A problem's data, or None if its tests need objects of the solution's classes, which are not plain data."""
    if "entry_point" in record:
        return _from_signature(record)
    if "test_list" in record:
        return _from_statement(record)
    raise DataError(f"it has neither HumanEval's 'entry_point' nor MBPP's 'test_list', only {', '.join(record)}")


def _from_signature(record: Record) -> dict[str, Any]:
    prompt, name, body, test = (
        text_field(record, key) for key in ("prompt", "entry_point", "canonical_solution", "test")
    )
    if name not in _defined(prompt + body, ast.FunctionDef) or "check" not in _defined(test, ast.FunctionDef):
        raise DataError(f"its solution must define {name}, and its 'test' must define check")
    request = f"Write the body of `{name}` in {FILE}. Hidden tests check it."
    stub = f"{prompt.rstrip()}\n    {UNWRITTEN}\n"
    return _problem(request, stub, prompt + body, {name}, test, [f"check({name})"])


def _from_statement(record: Record) -> dict[str, Any] | None:
    statement, solution, tests = text_field(record, "text"), text_field(record, "code"), record["test_list"]
    if not isinstance(tests, list) or len(tests) < 2 or not all(isinstance(test, str) for test in tests):
        raise DataError("its 'test_list' must hold an assertion to show, and at least one to hide")
    setup = text_field(record, "test_setup_code") if record.get("test_setup_code") else ""
    named = {node.id for text in (setup, *tests) for node in ast.walk(_parse(text)) if isinstance(node, ast.Name)}
    if named & _defined(solution, ast.ClassDef):
        return None
    if not (names := named & _defined(solution, ast.FunctionDef)):
        raise DataError("its tests call no function that its 'code' defines")
    request = f"{statement}\nPut your code in {FILE}. Hidden tests check it, such as: {tests[0]}"
    return _problem(request, "", solution, names, setup, tests)


def _problem(request: str, stub: str, solution: str, names: set[str], setup: str, tests: list[str]) -> dict[str, Any]:
    """The tests' other names, such as helpers and imports, are the reference solution's."""
    solution = solution.replace("\r\n", "\n")
    return {
        "request": request,
        "files": {FILE: stub},
        "fix": {"path": FILE, "new": solution},
        "functions": {name: f"solution.{name}" for name in sorted(names)},
        "setup": f"{solution}\n{setup}",
        "tests": tests,
    }


def _defined(source: str, kind: type[ast.FunctionDef | ast.ClassDef]) -> set[str]:
    return {node.name for node in _parse(source).body if isinstance(node, kind)}


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes in other people's regular expressions.
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise DataError(f"its code is not valid Python: {error}") from None
