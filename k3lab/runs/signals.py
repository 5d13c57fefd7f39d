"""SIGTERM and Ctrl-C only set a flag, which the loop reads between optimizer steps."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

# Slurm's `--signal` warns of a time limit with SIGUSR1.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopSignals:
    def __init__(self, *, announce: bool) -> None:
        self.received = 0
        self._announce = announce
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._receive) for number in _SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self._announce and not self.received and os.isatty(2):
            # Not `print`: the signal may have arrived in the middle of one.
            os.write(2, b"\nSaving at the end of this step. Ctrl-C again leaves at once.\n")
        self.received = number
