"""Coding domain: rewrite a program in fewer instructions, in a small language that rearranges words of four letters."""

import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, combinations, product
from random import Random
from typing import Any

from k3lab.datamodules.samples import Message
from k3lab.rl.tasks.base import Environment, Problem, Question
from k3lab.rl.tasks.generated import GeneratedTask, Style, by_style, check_range, trace

WORD = "abcd"  # what a trace runs the program on
TEST_WORDS = ("stop", "noon", "lamp", "eels")
MAX_INSTRUCTIONS = 3


def _swap(first: int, second: int) -> tuple[int, ...]:
    return tuple({first: second, second: first}.get(place, place) for place in range(len(WORD)))


# Each instruction as the places that the new word's letters come from.
INSTRUCTIONS: dict[str, tuple[int, ...]] = {
    "[left]": (1, 2, 3, 0),
    "[right]": (3, 0, 1, 2),
    "[reverse]": (3, 2, 1, 0),
    **{f"[swap {i + 1} {j + 1}]": _swap(i, j) for i, j in combinations(range(len(WORD)), 2)},
}


def parse(source: str) -> list[str] | None:
    """A program's instructions, or None if it holds anything else but white space."""
    program = re.findall(r"\[[^][]*\]|\S", source)
    return program if all(instruction in INSTRUCTIONS for instruction in program) else None


def run(program: Sequence[str], word: str) -> str:
    for instruction in program:
        word = "".join(word[place] for place in INSTRUCTIONS[instruction])
    return word


class Coding(GeneratedTask):
    """Any program of one to three instructions is correct if it gives the original's output for every test word.

    Args:
        steps: The fewest and the most instructions in the original.
        strides: Instructions between two written words, in the short, medium and long style.
    """

    name = "coding"

    def __init__(self, steps: tuple[int, int] = (4, 8), strides: tuple[int, int, int] = (4, 2, 1)) -> None:
        check_range("steps", steps, MAX_INSTRUCTIONS + 1, len(INSTRUCTIONS))
        self.steps, self.strides = steps, by_style(strides)
        self.words = [*INSTRUCTIONS, *_shortest_programs()]

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        program = random.sample(list(INSTRUCTIONS), random.randint(*self.steps))
        return {"program": program}, len(program)

    def environment(self, problem: Problem, seed: int = 0) -> Environment:
        original = problem.data["program"]
        return Question([Message("user", [WORD + "".join(original)])], partial(_passes_tests, original))

    def solve(self, problem: Problem, style: Style) -> Sequence[Message]:
        program = problem.data["program"]
        words = list(accumulate(program, lambda word, instruction: run([instruction], word), initial=WORD))
        return [Message("assistant", [_shortest_programs()[words[-1]]], trace(program, words, self.strides[style]))]


def _passes_tests(original: Sequence[str], source: str) -> float:
    program = parse(source)
    if not program or len(program) > MAX_INSTRUCTIONS:
        return 0.0
    return float(all(run(program, word) == run(original, word) for word in TEST_WORDS))


@cache
def _shortest_programs() -> dict[str, str]:
    """By what they make of WORD."""
    programs: dict[str, str] = {}
    for length in range(1, MAX_INSTRUCTIONS + 1):
        for program in product(INSTRUCTIONS, repeat=length):
            programs.setdefault(run(program, WORD), "".join(program))
    return programs
