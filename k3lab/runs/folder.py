"""The files of a run, and the lock that keeps two runs out of one folder."""

import errno
import fcntl
import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from k3lab.checkpoints import remove
from k3lab.config.schema import Recipe
from k3lab.datamodules.files import write_atomically
from k3lab.errors import UserError

_HEADER = "# The resolved recipe of this run, written by k3lab fit.\n"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.tokenizer = path / "tokenizer.json"
        self.inherited = path / "inherited_model.json"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.csv"
        self.curves = path / "curves.png"
        self.summary = path / "summary.json"
        self._lock = path / ".lock"

    @property
    def holds_a_run(self) -> bool:
        return self.recipe.is_file() and (self._lock.exists() or self.recipe.read_bytes().startswith(_HEADER.encode()))

    def write_recipe(self, recipe: Recipe) -> None:
        write_atomically(self.recipe, _HEADER + recipe.to_yaml())

    def has_recipe(self, recipe: Recipe) -> bool:
        return self.recipe.read_bytes() == (_HEADER + recipe.to_yaml()).encode()

    def check_usable(self) -> None:
        """A folder may hold a job's log already, but nothing that a run would write over."""
        ours = (self.recipe, self.tokenizer, self.checkpoints, self.metrics, self.curves, self.summary)
        try:
            existing = next(path for path in (self.path, *self.path.parents) if path.exists())
            found = [] if self.holds_a_run else [path.name for path in ours if path.exists()]
        except OSError as error:
            raise UserError(f"cannot use {self.path} as run.dir: {error.strerror}") from error
        if not existing.is_dir():
            raise UserError(f"cannot use {self.path} as run.dir: {existing} is a file")
        if found:
            raise UserError(f"{self.path} is not a k3lab run, yet it holds {', '.join(found)}. Choose another run.dir")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and hold it. A POSIX record lock ends with this process, whatever workers outlive it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"cannot use {self.path} as run.dir: {error.strerror}") from error
        try:
            self._acquire(descriptor)
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            os.close(descriptor)

    def _acquire(self, descriptor: int) -> None:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"cannot lock {self.path}: {error.strerror}. Put run.dir on another disk") from error
            holder = os.read(descriptor, 200).decode(errors="replace") or "another process"
            raise UserError(
                f"{self.path} is in use by another run ({holder}). Wait, or choose another run.dir"
            ) from None

    def remove_partial_files(self) -> None:
        """What a killed run was in the middle of writing."""
        for file in (*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")):
            remove(file)

    def set_aside(self) -> Path:
        """Rename the folder, and return its new name."""
        path = self.path.resolve()
        if Path.cwd().is_relative_to(path):
            raise UserError(f"cannot set {path} aside from inside it; run the command from another folder")
        names = (path.with_name(f"{path.name}.old-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        try:
            path.rename(aside)
            path.mkdir(exist_ok=True)  # run.dir may be a link to it
        except OSError as error:
            raise UserError(f"cannot rename {path} to {aside.name}: {error.strerror}") from error
        return aside if self.path.is_symlink() or self.path.name == ".." else self.path.with_name(aside.name)
