"""The `kernels` environment: a reference to make fast, and a referee in a sandbox of its own."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from random import Random
from typing import Any, Literal

import torch

from k3lab.agents import GeneratedAgentTask, ToolError, World, tool
from k3lab.agents.actions import Answer, Call, Read, Script, Write
from k3lab.agents.environments.grading import delivered, run_referee
from k3lab.agents.environments.kernels.operations import DTYPES, OPERATIONS, WIDTHS, Workload
from k3lab.agents.environments.kernels.reward import describe, reward
from k3lab.agents.environments.kernels.solutions import solution
from k3lab.agents.sandboxes import Limits, SandboxSpec
from k3lab.errors import UserError
from k3lab.rl.tasks.base import Problem

KERNEL = "kernel.py"
REQUEST_SECONDS = 60.0  # For loading a kernel, and for each round, in the first of which it compiles.
LIMITS = {"cpu": Limits(seconds=180), "cuda": Limits(seconds=180, memory_mb=16_384, processes=512, disk_mb=512)}

_clock = threading.Lock()  # Two kernels that are timed at once slow each other down.


class Kernels(GeneratedAgentTask):
    """Args:
    device: Where kernels run. It need not be where the model does.
    operations: Which of k3lab's operations to ask for.
    measurements: How often the agent may have its kernel checked and timed.
    """

    name = "kernels"
    max_turns = 16
    timeout = 3600.0  # Most of it may go on waiting for the clock.

    def __init__(
        self,
        device: Literal["cpu", "cuda"] = "cpu",
        operations: Sequence[str] = tuple(OPERATIONS),
        measurements: int = 3,
        **harness: Any,
    ) -> None:
        if device not in LIMITS:
            raise UserError(f"device must be cpu or cuda, got {device!r}")
        if not operations or not set(operations) <= OPERATIONS.keys():
            raise UserError(f"operations must be some of {', '.join(OPERATIONS)}, got {list(operations)}")
        if measurements < 0:
            raise UserError(f"measurements must be 0 or more, got {measurements}")
        self.sandbox_spec = SandboxSpec(LIMITS[device], gpu=device == "cuda")
        super().__init__(**harness)
        self.device, self.operations, self.measurements = device, list(operations), measurements
        self._remembered = lru_cache(maxsize=1024)(self._referee)

    def check(self) -> None:
        super().check()
        if self.device == "cuda" and not torch.cuda.is_available():
            raise UserError("the kernels' device is cuda, and PyTorch finds no GPU")

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        choices = {"name": self.operations, "dtype": DTYPES, "width": WIDTHS}
        return {key: random.choice(values) for key, values in choices.items()} | {"device": self.device}, 0

    def world(self, problem: Problem, seed: int) -> "Bench":
        return Bench(self, Workload(**problem.data))

    def verdict(self, workload: Workload, kernel: str, final: bool) -> dict[str, Any]:
        """Equal kernels get equal rewards. The final verdict is timed apart, so a lucky measurement cannot be kept."""
        with _clock:
            return self._remembered(workload, kernel, final)

    def _referee(self, workload: Workload, kernel: str, final: bool) -> dict[str, Any]:
        assert self.limited_spec
        with self.sandboxes.start(self.limited_spec) as sandbox:
            return run_referee(sandbox, "timing", workload.job(REQUEST_SECONDS), workload.files(kernel))


class Bench(World):
    def __init__(self, task: Kernels, workload: Workload) -> None:
        super().__init__()
        self.task, self.workload = task, workload
        self.state = {"measured": 0}

    def files(self) -> dict[str, str]:
        return {"reference.py": self.workload.reference}

    def begin(self) -> str:
        inputs = self.workload.inputs
        tensors = ", ".join(f"{name} is {dtype} {shape}" for name, (shape, dtype) in inputs.items())
        means = "Triton or PyTorch, on a GPU" if self.workload.device == "cuda" else "PyTorch, on one CPU thread"
        return (
            f"Write `kernel({', '.join(inputs)}, out)` in {KERNEL}, a file that stands alone. It must fill `out` with "
            f"what `reference` in reference.py returns, as precisely, and as fast as you can. Use {means}. Here "
            f"{tensors}, and out is like the first. CUDA graphs, cached results and lowered precision score nothing. "
            f"You may have it measured {self.task.measurements} times."
        )

    @tool
    def measure(self) -> str:
        """Checks kernel.py, and times it beside an expert's kernel and the memory's roofline."""
        if self.state["measured"] >= self.task.measurements:
            raise ToolError("you have no measurements left")
        if not (kernel := delivered(self.sandbox, KERNEL)).strip():
            raise ToolError(f"{KERNEL} is missing or empty")
        self.state["measured"] += 1
        return describe(self._verdict(kernel, final=False))

    def grade(self, answer: str) -> float:
        kernel = delivered(self.sandbox, KERNEL)
        return reward(self._verdict(kernel, final=True)) if kernel.strip() else 0.0

    def _verdict(self, kernel: str, final: bool) -> dict[str, Any]:
        self.sandbox.pause()  # or a background job could slow the expert's kernel down
        try:
            return self.task.verdict(self.workload, kernel, final)
        finally:
            self.sandbox.resume()

    def expert(self) -> Script:
        yield Read("reference.py")
        yield Write(KERNEL, solution(self.workload))
        if self.task.measurements:
            yield Call("measure")
        yield Answer(f"The kernel is in {KERNEL}.")
