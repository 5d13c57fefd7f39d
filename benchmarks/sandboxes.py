"""What a local sandbox costs: each operation's time, and the memory and CPU time of many paused ones.

python -m benchmarks.sandboxes [--paused 200]
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from k3lab.agents.sandboxes import LocalSandboxes, Sandbox, SandboxSpec

SOURCES = sorted(Path(os.__file__).parent.glob("*.py"))[:40]  # A workspace of real code.


def fill(sandbox: Sandbox) -> None:
    for file in SOURCES:
        sandbox.write(file.name, file.read_bytes())


def time_operations(provider: LocalSandboxes, repeats: int) -> None:
    seconds = defaultdict(list)

    def timed(name: str, operation: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = operation()
        seconds[name].append(time.perf_counter() - started)
        return result

    for _ in range(repeats):
        sandbox = timed("start", partial(provider.start, SandboxSpec()))
        timed("run `true`", partial(sandbox.run, "true"))
        timed("write a file", partial(sandbox.write, "note", "text"))
        timed("read a file", partial(sandbox.read, "note"))
        timed("snapshot, one file", sandbox.snapshot)
        fill(sandbox)
        sandbox.run("sleep 600 >/dev/null 2>&1 &")
        timed("pause", sandbox.pause)
        timed("resume", sandbox.resume)
        snapshot = timed("snapshot, full", sandbox.snapshot)
        timed("start from it", partial(provider.start, SandboxSpec(), snapshot)).close()
        timed("close", sandbox.close)
    print(f"A full workspace is {len(SOURCES)} files, {sum(file.stat().st_size for file in SOURCES) / 1e6:.1f} MB.")
    print(f"{'ms':20}{'median':>8}{'worst':>8}")
    for name, times in seconds.items():
        print(f"{name:20}{statistics.median(times) * 1e3:8.2f}{max(times) * 1e3:8.2f}")


def descendants() -> dict[int, int]:
    """This process's, each with the clock ticks that it has used."""
    parents, ticks = {}, {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            stat = (folder / "stat").read_text().rpartition(") ")[2].split()
            parents[int(folder.name)], ticks[int(folder.name)] = int(stat[1]), int(stat[11]) + int(stat[12])
    found, generation = {}, {os.getpid()}
    while generation := {process for process, parent in parents.items() if parent in generation}:
        found |= {process: ticks[process] for process in generation}
    return found


def resident_mb(process: int) -> float:
    """What is its own, less what files back."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def hold(provider: LocalSandboxes, count: int, seconds: float) -> None:
    with ExitStack() as held:
        sandboxes = [held.enter_context(provider.start(SandboxSpec())) for _ in range(count)]
        for number, sandbox in enumerate(sandboxes):
            sandbox.run(f"echo {number} >number; (sleep 5; while :; do :; done) >/dev/null 2>&1 &")
            sandbox.pause()
        before = descendants()
        time.sleep(seconds)
        cores = (sum(descendants().values()) - sum(before.values())) / os.sysconf("SC_CLK_TCK") / seconds
        memory = sum(map(resident_mb, before))
        print(f"{count} paused, each with a background job: {memory:.0f} MB and {cores:.1%} of a core in all")
        intact = 0
        for number, sandbox in enumerate(sandboxes):
            sandbox.resume()
            intact += sandbox.read("number") == b"%d\n" % number
            sandbox.close()
    print(f"{intact} resumed with their files; {sum(Path(f'/proc/{p}').exists() for p in before)} processes are left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--paused", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=10, help="for which they are held")
    args, provider = parser.parse_args(), LocalSandboxes()
    provider.check()
    time_operations(provider, args.repeats)
    hold(provider, args.paused, args.seconds)


if __name__ == "__main__":
    main()
