"""The command line: one module per command, each with `add_arguments(parser)` and `run(args)`."""

from k3lab.cli.main import main

__all__ = ["main"]
