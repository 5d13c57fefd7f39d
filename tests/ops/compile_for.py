"""Compile an operation's kernels for a GPU that is not there, and report what each needs.

    python -m tests.ops.compile_for sm_90 tests/ops/test_experts.py:small_layer [--dump FOLDER]

The named function takes no arguments and calls the operation, forward and backward, on meta or CPU tensors. Each
launch is compiled instead of run, so the outputs hold garbage. `k3lab.ops.card.card` describes the chosen GPU.
"""

import argparse
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from k3lab.ops import card, dispatch

CARDS = {
    "sm_80": card.Card(80, 163 * 1024, 108),
    "sm_89": card.Card(89, 99 * 1024, 128),
    "sm_90": card.Card(90, 227 * 1024, 132),
}


class Kernel(NamedTuple):
    name: str
    shared_memory: int
    registers: int
    spilled_bytes: int
    warps: int
    compile_seconds: float


def compile_for(target, function):
    """The distinct kernels that the module-level `function` launches, in order.

    Runs in a process of its own, because this one may have defined the kernels for the interpreter.
    """
    name = f"{inspect.getsourcefile(function)}:{function.__name__}"
    command = [sys.executable, "-m", "tests.ops.compile_for", target, name, "--json"]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True)
    return [Kernel(*fields) for fields in json.loads(output.stdout.splitlines()[-1])]


def assert_fits(target, function):
    kernels = compile_for(target, function)
    assert kernels, "no kernel was launched"
    too_large = [kernel for kernel in kernels if kernel.shared_memory > CARDS[target].shared_memory]
    assert not too_large, too_large


@contextmanager
def compiling_for(target, dump=None):
    """Within the block, launches only compile. Yields the list of kernels, which grows as they do."""
    import triton
    from triton.backends.compiler import GPUTarget

    launch, kernels, seen = triton.JITFunction.run, [], set()
    driver = SimpleNamespace(
        get_current_device=lambda: target,  # Triton keeps its compiled kernels per device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", CARDS[target].capability, 32),
    )

    def compile_only(self, *args, grid, warmup, **kwargs):
        start = time.process_time() + os.times().children_user
        compiled = launch(self, *args, grid=grid, warmup=True, **kwargs)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            kernels.append(_describe(compiled, time.process_time() + os.times().children_user - start))
            if dump:
                _dump(compiled, dump / f"{len(kernels)}{compiled.name}")
        return compiled

    card.card.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(card, "STAND_IN", CARDS[target]),
        mock.patch.object(dispatch, "_device_obstacle", return_value=None),
        dispatch.use_kernels("triton"),
    ):
        yield kernels
    card.card.cache_clear()


def _describe(compiled, seconds):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    metadata = compiled.metadata
    return Kernel(compiled.name, metadata.shared, registers, stack, metadata.num_warps, round(seconds, 1))


def _dump(compiled, stem):
    stem.parent.mkdir(parents=True, exist_ok=True)
    for stage in ("ttgir", "ptx", "sass"):
        stem.with_suffix(f".{stage}").write_text(compiled.asm[stage])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=CARDS)
    parser.add_argument("function", help="FILE:FUNCTION")
    parser.add_argument("--dump", type=Path, help="a folder for each kernel's Triton IR, PTX and SASS")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)

    file, name = arguments.function.rsplit(":", 1)
    with compiling_for(arguments.target, arguments.dump) as kernels:
        runpy.run_path(file)[name]()
    if arguments.json:
        print(json.dumps(kernels))
        return
    print(f"{'kernel':<40}{'shared bytes':>14}{'registers':>14}{'spilled bytes':>14}{'warps':>14}{'compile s':>14}")
    for name, *figures in kernels:
        print(f"{name:<40}" + "".join(f"{figure:>14}" for figure in figures))


if __name__ == "__main__":
    main()
