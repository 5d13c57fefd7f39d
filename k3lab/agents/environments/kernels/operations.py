"""k3lab's own operations as problems: the reference that the agent sees, and the expert that it is timed against."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from k3lab import ops

HEADS = 8
GAIN = "gain"  # float32, with one value for each column. Every other input has the output's shape and dtype.


class Operation(NamedTuple):
    package: str  # of k3lab.ops
    function: str
    inputs: tuple[str, ...]
    constants: str
    powers: tuple[float, float]  # Each row of an input is scaled by ten to a power between these.
    has_heads: bool = False


OPERATIONS = {
    "rms_norm": Operation("rms_norm", "rms_norm", ("x", GAIN), "1e-5", (-3, 3)),
    "gated_norm": Operation("gated_norm", "gated_rms_norm", ("x", "gate", GAIN), "1e-5", (-3, 3), has_heads=True),
    "situ_glu": Operation("glu", "glu", ("gate", "up"), "(4.0, 25.0)", (0, 1.5)),
    "swiglu": Operation("glu", "glu", ("gate", "up"), "None", (0, 1.5)),
}
DTYPES = ("float32", "bfloat16")
WIDTHS = range(512, 4097, 256)
# The bytes of an output, and the calls in a round. A GPU's round is far larger than its L2 cache, and a CPU's so short
# that some rounds run without being interrupted.
SIZES = {"cpu": (1 << 18, 2), "cuda": (1 << 27, 8)}

_EXPERT = """\
from k3lab.ops.{package} import {function}


def kernel({inputs}, out):
    out.copy_({call})


def copy(first, *others):
    others[-1].copy_(first)
"""


@dataclass(frozen=True)
class Workload:
    name: str
    dtype: str
    width: int
    device: str
    rows: int | None = None  # None is as many as make an output of the device's size.

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.name]

    @property
    def inputs(self) -> dict[str, tuple[list[int], str]]:
        """Each one's shape and dtype."""
        row = [HEADS, self.width // HEADS] if self.operation.has_heads else [self.width]
        shape = [self.rows or SIZES[self.device][0] // (self.width * (4 if self.dtype == "float32" else 2)), *row]
        return {name: (row[-1:], "float32") if name == GAIN else (shape, self.dtype) for name in self.operation.inputs}

    @property
    def reference(self) -> str:
        source = _sources(self.operation.package)[f"k3lab/ops/{self.operation.package}/reference.py"]
        return f"{source}\n\ndef reference({', '.join(self.operation.inputs)}):\n    return {self._call}\n"

    def job(self, timeout: float) -> dict[str, Any]:
        settings = {"device": self.device, "calls": SIZES[self.device][1], "timeout": timeout}
        return settings | {"inputs": list(self.inputs.values()), "powers": self.operation.powers}

    def files(self, kernel: str) -> dict[str, str]:
        """What the referee needs. The expert is the operation as the model calls it: Triton on a GPU, else PyTorch."""
        package, function, inputs, *_ = self.operation
        expert = _EXPERT.format(package=package, function=function, inputs=", ".join(inputs), call=self._call)
        return _sources(package) | {"reference.py": self.reference, "expert.py": expert, "kernel.py": kernel}

    @property
    def _call(self) -> str:
        return f"{self.operation.function}({', '.join(self.operation.inputs)}, {self.operation.constants})"


@cache
def _sources(package: str) -> dict[str, str]:
    folder = Path(ops.__file__).parent
    paths = [*folder.glob("*.py"), *(folder / package).glob("*.py")]
    found = {f"k3lab/ops/{path.relative_to(folder).as_posix()}": path.read_text(encoding="utf-8") for path in paths}
    return found | {"k3lab/__init__.py": ""}
