"""Sends the driver into a sandbox, and reads back what it saw."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3lab.agents.environments.web.pages import FILE, HEIGHT, WIDTH
from k3lab.agents.sandboxes import WORKSPACE, Sandbox, SandboxError

START_SECONDS = 120.0  # For the browser to start, on a machine that may be busy.
_DRIVER, _OUTPUT = "/tmp/driver.py", "/tmp/visits.json"


@dataclass(frozen=True)
class Visit:
    """Attributes:
    errors: Uncaught exceptions, files that did not load, a crash or a hang. After one, the rest may be empty.
    elements: For each id, its `tag`, `text` and `box`, or None if it cannot be seen.
    screenshot: A PNG file.
    trials: For each, what `out` showed at first and after every step.
    """

    errors: list[str]
    elements: dict[str, dict[str, Any] | None]
    screenshot: bytes
    trials: list[list[str | None]]


def browse(
    sandbox: Sandbox,
    pages: Sequence[str | None],
    seconds: float,
    *,
    steps: Sequence[str] = (),
    ids: Sequence[str] = (),
    trials: Sequence[Sequence[str]] = (),
) -> list[Visit]:
    """Visits each page, given as HTML or as None for the workspace's, which comes last. Each may take `seconds`.

    The sandbox must be one in which the agent runs nothing, such as a fork, and is of no use afterwards.
    """
    job = {"pages": pages, "seconds": seconds, "steps": steps, "ids": ids, "trials": trials, "output": _OUTPUT}
    job |= {"folder": WORKSPACE, "file": FILE, "window": {"width": WIDTH, "height": HEIGHT}}
    sandbox.write(_DRIVER, Path(__file__).with_name("driver.py").read_bytes())
    # With -I, Python imports nothing from the workspace.
    command, limit = f"cd /tmp && exec python -I {_DRIVER}", START_SECONDS + len(pages) * seconds
    result = sandbox.run(command, stdin=json.dumps(job), seconds=limit)
    if result.exceeded == "memory" and None in pages:
        return [Visit(["the page takes too much memory"], {}, b"", [])] * len(pages)
    if not result.ok:
        cause = f"it ran out of {result.exceeded}" if result.exceeded else result.stderr.strip()[-500:]
        raise SandboxError(f"the browser failed: {cause}")
    found = json.loads(sandbox.read(_OUTPUT))
    visits = [Visit(**visit | {"screenshot": base64.b64decode(visit["screenshot"])}) for visit in found]
    for html, visit in zip(pages, visits, strict=False):  # A hang ends the list.
        if html is not None and visit.errors:
            raise SandboxError(f"the browser failed on the reference page: {visit.errors[0]}")
    return visits
