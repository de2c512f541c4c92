"""The files of a run directory, other than its checkpoints."""

import contextlib
import errno
import fcntl
import json
import os
import re
import socket
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from meshfit.cluster import hosts
from meshfit.configs import stored
from meshfit.configs.errors import UsageError, some_of


def is_remote(path: Any) -> bool:
    return "://" in str(path)


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    """Orbax refuses a relative path. `epath` is the path library that it uses for `gs://`."""
    return epath.Path(path if is_remote(path) else Path(path).expanduser().resolve())


def write_whole(path: epath.Path, content: bytes) -> None:
    """Replaces a file so that a kill leaves the old content or the new."""
    if is_remote(path):
        path.write_bytes(content)  # Object stores replace atomically.
        return
    partial = path.parent / f".{path.name}.partial"
    partial.write_bytes(content)
    partial.replace(path)


def append_line(path: epath.Path, record: dict[str, Any]) -> None:
    line = json.dumps(record).encode() + b"\n"
    if is_remote(path):
        path.write_bytes((path.read_bytes() if path.exists() else b"") + line)
        return
    with open(path, "ab+") as file:
        file.seek(max(file.tell() - 1, 0))
        # A torn line must not swallow this one.
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)


def read_lines(path: epath.Path) -> list[dict[str, Any]]:
    """The records of a JSON Lines file. A line torn by a kill is passed over."""
    return parse_lines(path.read_bytes())[0] if path.exists() else []


def parse_lines(content: bytes) -> tuple[list[dict[str, Any]], list[str]]:
    """The records, and the other lines, apart from a last record that a kill cut short."""
    lines = re.split(r"[\r\n]", content.decode(json.detect_encoding(content), "replace"))
    records, foreign = [], []
    for number, line in enumerate(lines, 1):
        is_torn = number == len(lines) and '{"step": '.startswith(line[:9])
        if record := _record(line):
            records.append(record)
        elif line.strip() and not is_torn:
            foreign.append(line)
    return records, foreign


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line.lstrip("\ufeff"))
    except json.JSONDecodeError:
        return None
    # A trip through a data frame can turn step 100 into 100.0.
    step = record.get("step") if isinstance(record, dict) else None
    is_whole = isinstance(step, int | float) and step % 1 == 0
    return record | {"step": int(record["step"])} if is_whole else None


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute(path)
        if "[" in str(self.path):
            raise UsageError(
                f"workdir={str(self.path)!r} has a bracket in its path. Orbax would save there but "
                "could not restore. Choose a path without '['."
            )
        if not is_remote(self.path) and self.path.exists() and not self.path.is_dir():
            raise UsageError(f"workdir={str(self.path)!r} is a file. Name a directory.")
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        # One line each time that training starts: the devices, the layout, what changed.
        self.starts = self.path / "starts.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self._no_lock = f"{self.path} cannot be locked. Keep other runs out of it yourself."

    def read_config(self) -> dict[str, Any]:
        if not self.config.exists():
            inside = sorted(self.path.iterdir()) if self.path.is_dir() else []
            near = [self.path.parent, self.path.parent.parent, *inside]
            runs = [path for path in near if path.is_dir() and (path / "starts.jsonl").exists()]
            hint = f"Did you mean {some_of(runs, 4)}?" if runs else "Give a run's workdir."
            raise UsageError(f"{self.path} is not a run directory: it has no config.json. {hint}")
        return stored.parse_json(self.config.read_bytes(), self.config)

    def write_config(self, saved: dict[str, Any]) -> None:
        write_whole(self.config, json.dumps(saved, indent=2).encode() + b"\n")

    def refuse_foreign_files(self) -> None:
        """Another tool's config.json or metrics.jsonl must not be overwritten."""
        if self.starts.exists():
            return
        for file in (self.config, self.metrics):
            if file.exists() and not (
                self.config.exists() and b"__meshfit__" in self.config.read_bytes()
            ):
                raise UsageError(
                    f"workdir={str(self.path)!r} has a {file.name} that meshfit did not write. "
                    "Choose another workdir, or move that file."
                )

    def last_start(self) -> dict[str, Any]:
        return hosts.from_lead(lambda: [{}, *read_lines(self.starts)][-1])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system drops the lock however its process ends."""
        with contextlib.ExitStack() as held:
            hosts.from_lead(lambda: self._lock(held))
            # An object store has no empty folders to look for.
            if False in (seen := hosts.exchange(is_remote(self.path) or self.checkpoints.exists())):
                raise UsageError(
                    f"Host {seen.index(False)} cannot see workdir={str(self.path)!r}. Every host "
                    "writes part of a checkpoint, so use a file system that all of them share."
                )
            yield

    def _lock(self, held: contextlib.ExitStack) -> None:
        try:
            self.refuse_foreign_files()
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            if is_remote(self.path):
                warnings.warn(self._no_lock, stacklevel=1)
                return
            file = held.enter_context(open(self.path / ".lock", "a+"))  # noqa: SIM115
        except OSError as error:
            raise UsageError(
                f"workdir={str(self.path)!r} cannot be written: {error.strerror or error}. "
                "Choose another, or fix its permissions."
            ) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                warnings.warn(self._no_lock, stacklevel=1)
                return
            file.seek(0)
            raise UsageError(
                f"workdir={str(self.path)!r} is in use by {file.read() or 'another run'}. Stop "
                "that run, or choose another workdir."
            ) from None
        # Explicit, since a child forked meanwhile would keep the lock past our close.
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)
        file.truncate(0)
        with contextlib.suppress(OSError):
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
