"""The file operations of a run, on a local or shared file system."""

import errno
import fcntl
import os
import shutil
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from etils import epath

from meshfit.errors import InUseError, UsageError
from meshfit.store import lease

_VISIBLE_WITHIN_SECONDS = 10


class Disk:
    def absolute(self, path: epath.PathLike) -> epath.Path:
        return epath.Path(Path(path).expanduser().resolve())

    def local_path(self, path: epath.Path) -> str | None:
        """`path` as a library that writes only to a disk can use it. A bucket gives None."""
        return str(path)

    def fetch(self, file: epath.Path) -> str:
        """A local path with the file's content. A bucket downloads it."""
        return str(file)

    def upload(self, source: Path, file: epath.Path) -> None:
        self.make_folder(file.parent)
        shutil.move(source, file)

    def names(self, folder: epath.Path) -> set[str]:
        """The names in a folder. Empty if it is missing, or is a file."""
        try:
            return set(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def folders(self, folder: epath.Path) -> set[str]:
        entries = [Path(folder, name) for name in self.names(folder)]
        for link in entries:
            if link.name.isdigit() and link.is_symlink() and not link.exists():
                raise UsageError(
                    f"{link} is a link to {link.readlink()}, which is missing. Bring that back, or "
                    "remove the link."
                )
        return {entry.name for entry in entries if entry.is_dir()}

    def sees(self, file: epath.Path) -> bool:
        """Whether a file that another host has just made becomes visible here, within a wait."""
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while not file.exists() and time.monotonic() < deadline:
            # NFS remembers that a name was missing, until it looks at that name's folder again.
            for folder in reversed(Path(file).parents):
                with suppress(OSError):
                    os.scandir(folder).close()
            time.sleep(0.1)
        return file.exists()

    def is_file(self, path: epath.Path) -> bool:
        return path.exists() and not path.is_dir()

    def make_folder(self, path: epath.Path) -> None:
        path.mkdir(parents=True, exist_ok=True)

    def write_whole(self, path: epath.Path, content: bytes) -> None:
        """Replaces a file atomically. If it is a link, the link's target is left alone."""
        lease.require(path)
        partial = path.parent / f".{path.name}.partial"
        partial.write_bytes(content)
        partial.replace(path)

    def write_file(self, path: epath.Path, content: bytes) -> None:
        """Writes in place, whoever holds the lock."""
        self.make_folder(path.parent)
        path.write_bytes(content)

    def remove_file(self, path: epath.Path) -> None:
        path.unlink(missing_ok=True)

    def write_times(self, folder: epath.Path) -> dict[str, float]:
        """When each file in a folder was last written, in seconds."""
        times = {}
        for name in self.names(folder):
            # Opened, since a network file system may otherwise answer from its cache.
            with suppress(FileNotFoundError), open(folder / name, "rb") as file:
                times[name] = os.fstat(file.fileno()).st_mtime
        return times

    def signature(self, path: epath.Path) -> list[object]:
        """A value that changes when a file at or under `path` is written, added or removed."""
        files = filter(Path.is_file, [Path(path), *sorted(Path(path).rglob("*"))])
        return [[str(x), x.stat().st_size, x.stat().st_mtime_ns] for x in files]

    def open_log(self, path: epath.Path, is_text: bool) -> "Log":
        return Log(path, is_text)

    def is_unfinished(self, step: epath.Path) -> bool:
        return False  # Orbax gives a step its name only once it is whole.

    def move_step(self, step: epath.Path, target: epath.Path) -> None:
        lease.require(step)
        os.rename(step, target)

    def remove_step(self, step: epath.Path) -> None:
        """Deletes a checkpoint, renaming it first so that a kill cannot leave half of one."""
        self.move_step(step, renamed := step.parent / f"pruning-{step.name}")
        self.remove_folder(renamed)

    def remove_folder(self, folder: epath.Path) -> None:
        if os.path.islink(folder):
            os.unlink(folder)
        else:
            shutil.rmtree(folder)

    def kvstore(self, folder: epath.Path) -> dict[str, str]:
        """The folder as a TensorStore key-value store."""
        return {"driver": "file", "path": f"{folder}/"}

    def lock(self, folder: epath.Path, held: ExitStack) -> None:
        """Locks a workdir until `held` closes or the process ends."""
        file = held.enter_context(open(folder / ".lock", "a+"))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return lease.take(self, folder, held)  # As on many Lustre mounts.
            file.seek(0)
            raise InUseError(file.read() or "another run") from None
        # Explicit, since a child forked meanwhile would keep the lock past our close.
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)
        file.truncate(0)
        with suppress(OSError):
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())

    def require_saving(self, root: epath.Path) -> None:
        """Checks that a folder in `root` can be renamed, which is how a save is committed."""
        # Named as an unfinished save, so that the next start clears them after a kill.
        before, after = (root / f"0.orbax-checkpoint-tmp-{name}" for name in ("probe", "probed"))
        self.make_folder(before)
        (before / "file").write_bytes(b"")
        try:
            self.move_step(before, after)
        except OSError as error:
            self.remove_folder(before)
            raise UsageError(
                f"{root} is on a file system that cannot rename a folder ({error.strerror}), which "
                "every save needs. For a mounted bucket, give its gs:// address as the workdir."
            ) from None
        self.remove_folder(after)


class Log:
    """An append-only file."""

    def __init__(self, path: epath.Path, is_text: bool) -> None:
        self._path, self._is_text = path, is_text

    def write(self, content: bytes) -> None:
        lease.require(self._path)
        with open(self._path, "ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            # A torn line must not swallow this one.
            is_torn = self._is_text and file.read(1) not in (b"", b"\n")
            file.write(b"\n" + content if is_torn else content)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
