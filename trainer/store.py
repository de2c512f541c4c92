"""What differs between a local disk and an object store. Paths are `epath`'s, as Orbax's are."""

import errno
import fcntl
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from etils import epath

# Orbax writes this last into each step.
_COMMITTED = "commit_success.txt"


class InUseError(Exception):
    """Another run holds the lock. The message says which."""


class Disk:
    def absolute(self, path: Any) -> epath.Path:
        return epath.Path(Path(path).expanduser().resolve())

    def local_path(self, path: epath.Path) -> str | None:
        """For a library that can only write to a disk."""
        return str(path)

    def has_folder(self, path: epath.Path) -> bool:
        return path.is_dir()

    def is_file(self, path: epath.Path) -> bool:
        return path.exists() and not path.is_dir()

    def make_folder(self, path: epath.Path) -> None:
        path.mkdir(parents=True, exist_ok=True)

    def write_whole(self, path: epath.Path, content: bytes) -> None:
        """Replaces a file so that a kill leaves the old content or the new."""
        partial = path.parent / f".{path.name}.partial"
        partial.write_bytes(content)
        partial.replace(path)

    def append_line(self, path: epath.Path, line: bytes) -> None:
        with open(path, "ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            # A torn line must not swallow this one.
            file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)

    def is_unfinished(self, step: epath.Path) -> bool:
        return False  # Orbax gives a step its name only once it is whole.

    def remove_step(self, step: epath.Path) -> None:
        """First makes it no step at all, so that a kill cannot leave half of one."""
        step.rename(step.parent / f"pruning-{step.name}").rmtree()

    def kvstore(self, folder: epath.Path) -> Any:
        """The folder as TensorStore names it."""
        return {"driver": "file", "path": f"{folder}/"}

    def lock(self, folder: epath.Path, held: ExitStack) -> bool:
        """Keeps other runs out until `held` closes or the process ends. False if it cannot."""
        file = held.enter_context(open(folder / ".lock", "a+"))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return False
            file.seek(0)
            raise InUseError(file.read() or "another run") from None
        # Explicit, since a child forked meanwhile would keep the lock past our close.
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)
        file.truncate(0)
        with suppress(OSError):
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        return True


class Bucket:
    """It has no folders, no renaming and no appending, but replaces an object in one go."""

    def absolute(self, path: Any) -> epath.Path:
        return epath.Path(path)

    def local_path(self, path: epath.Path) -> str | None:
        return None

    def has_folder(self, path: epath.Path) -> bool:
        return True

    def is_file(self, path: epath.Path) -> bool:
        return False  # An object's name can be the start of other names too.

    def make_folder(self, path: epath.Path) -> None:
        pass

    def write_whole(self, path: epath.Path, content: bytes) -> None:
        path.write_bytes(content)

    def append_line(self, path: epath.Path, line: bytes) -> None:
        path.write_bytes((path.read_bytes() if path.exists() else b"") + line)

    def is_unfinished(self, step: epath.Path) -> bool:
        return not (step / _COMMITTED).exists()

    def remove_step(self, step: epath.Path) -> None:
        (step / _COMMITTED).unlink()
        step.rmtree()

    def kvstore(self, folder: epath.Path) -> Any:
        return f"{folder}/"

    def lock(self, folder: epath.Path, held: ExitStack) -> bool:
        return False


def store_of(path: Any) -> Disk | Bucket:
    return Bucket() if "://" in str(path) else Disk()


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    """Orbax refuses a relative path."""
    return store_of(path).absolute(path)
