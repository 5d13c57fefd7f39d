"""Files go in and out through the sandbox's own programs, so that no path or link can lead out of it."""

from abc import abstractmethod
from pathlib import PurePosixPath

from k3lab.agents.sandboxes.base import WORKSPACE, FileError, Sandbox, SandboxError, SnapshotError

_READ = 'test -e "$1" || { echo "No such file" >&2; exit 1; }; test -f "$1" && exec /bin/cat -- "$1"'
_WRITE = 'test ! -e "$1" -o -f "$1" && { test -d "$2" || /bin/mkdir -p -- "$2"; } && exec /bin/cat > "$1"'
_PACK = f"exec /bin/tar -C {WORKSPACE} --create --sparse --ignore-failed-read --format=posix -I 'gzip -1' ."
_UNPACK = f"exec /bin/tar -C {WORKSPACE} --extract --preserve-permissions --gzip"


class CopyingSandbox(Sandbox):
    paused = False

    @abstractmethod
    def copy(self, script: str, *arguments: str, stdin: bytes = b"") -> bytes:
        """The output of a script for /bin/sh. Raises FileError."""

    def read(self, path: str) -> bytes:
        self.require_running()
        try:
            return self.copy(_READ, path)
        except FileError as error:
            raise FileError(f"cannot read {path}: {error}") from None

    def write(self, path: str, data: bytes | str) -> None:
        self.require_running()
        try:
            self.copy(_WRITE, path, str(PurePosixPath(path).parent), stdin=encoded(data))
        except FileError as error:
            raise FileError(f"cannot write {path}: {error}") from None

    def pack(self) -> bytes:
        """A gzipped tar file of the workspace. Processes and /tmp are not in it."""
        try:
            return self.copy(_PACK)
        except FileError as error:
            raise SnapshotError(f"cannot take a snapshot: {error}") from None

    def unpack(self, snapshot: bytes) -> None:
        """A sandbox in which this fails is closed."""
        try:
            self.copy(_UNPACK, stdin=snapshot)
        except FileError as error:
            self.close()
            raise SnapshotError(f"cannot restore a snapshot: {error}") from None

    def require_running(self) -> None:
        if self.paused:
            raise SandboxError("the sandbox is paused: resume it first")


def encoded(text: bytes | str) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="replace")


def copy_error(stderr: str) -> FileError:
    return FileError(stderr.strip().rpartition(": ")[2][:200] or "it is not a regular file")
