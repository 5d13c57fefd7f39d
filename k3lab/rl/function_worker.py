"""The process that `UserFunction` starts. It runs as a script and imports no k3lab, so it is up in milliseconds."""

import importlib
import json
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any


def serve(connection: Connection) -> None:
    sys.path[:], name = connection.recv()
    found: list[Callable[..., Any]] = []
    _answer(connection, lambda: found.append(_load(name)))
    while found:
        arguments, seconds = connection.recv()
        signal.setitimer(signal.ITIMER_REAL, seconds)  # ends a hung call even if the parent is gone
        _answer(connection, partial(found[0], *arguments))
        signal.setitimer(signal.ITIMER_REAL, 0)


def _load(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(".")
    function = getattr(importlib.import_module(module), attribute)
    if not callable(function):
        raise TypeError(f"{name} is not a function")
    return function


def _answer(connection: Connection, call: Callable[[], Any]) -> None:
    try:
        answer = json.dumps({"result": call()}, default=float)  # `float` takes NumPy's and PyTorch's scalars
    except BaseException as error:  # noqa: BLE001 (the parent raises it again)
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename != __file__ and "importlib" not in frame.filename]
        answer = json.dumps(
            {"error": "".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)])}
        )
    sys.stdout.flush()
    connection.send_bytes(answer.encode())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
