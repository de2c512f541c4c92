"""A run directory: where its files are, and its lock."""

import contextlib
import uuid
from collections.abc import Iterator

from etils import epath

from meshfit.checkpoints import steps
from meshfit.checkpoints.lines import read_lines
from meshfit.cluster import hosts
from meshfit.configs import stored
from meshfit.errors import InUseError, UsageError, is_outage, some_of
from meshfit.store import absolute, store_of
from meshfit.trees import Json


class Workdir:
    def __init__(self, path: epath.PathLike) -> None:
        self.path = absolute(path)
        self.store = store_of(self.path)
        if "[" in str(self.path):
            raise UsageError(
                f"workdir={str(self.path)!r} has a bracket in its path. Orbax would save there but "
                "could not restore. Choose a path without '['."
            )
        if self.store.is_file(self.path):
            raise UsageError(f"workdir={str(self.path)!r} is a file. Name a directory.")
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        # One line each time that training starts: the devices, the layout, what changed.
        self.starts = self.path / "starts.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.origins = self.path / "origins"  # The small files of the models that it began from.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workdir) and other.path == self.path

    def read_config(self) -> Json:
        if not self.config.exists():
            inside = [self.path / name for name in sorted(self.store.folders(self.path))]
            above = [path for path in self.path.parents[:2] if not str(path).endswith("://")]
            runs = [path for path in above + inside if (path / "starts.jsonl").exists()]
            hint = f"Did you mean {some_of(runs, 4)}?" if runs else "Give a run's workdir."
            raise UsageError(f"{self.path} is not a run directory: it has no config.json. {hint}")
        return stored.read_config(self.config)

    def write_config(self, saved: Json) -> None:
        self.store.write_whole(self.config, stored.dump(saved))

    def refuse_foreign_files(self) -> None:
        """Raises if a run here would overwrite another tool's config.json or metrics.jsonl."""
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

    def identity(self) -> str:
        """Text that tells this run from its copies, and from one that takes its place later."""
        starts = read_lines(self.starts)
        # If its checkpoints were removed, it began again.
        first = min(reversed(starts), key=lambda start: start.get("step", 0), default={})
        return f"{self.path} {first.get('time', '')}"

    def last_start(self) -> Json:
        return hosts.from_lead(lambda: [{}, *read_lines(self.starts)][-1])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the workdir for the `with` block, and clears what a killed run left in it."""
        with contextlib.ExitStack() as held:
            hosts.from_lead(lambda: self._lock(held))
            if hosts.count() > 1:
                self._require_shared()
            yield

    def _require_shared(self) -> None:
        """Raises unless every host sees a new file here. One may have a local folder instead."""

        def mark() -> str:
            self.store.write_whole(self.path / (name := f".roll-call-{uuid.uuid4().hex}"), b"")
            return name

        file = self.path / hosts.from_lead(mark)
        seen = hosts.exchange(self.store.sees(file))
        hosts.from_lead(file.unlink)
        if False in seen:
            raise UsageError(
                f"Host {seen.index(False)} cannot see workdir={str(self.path)!r}. Every host "
                "writes part of a checkpoint, so use a file system that all of them share."
            )

    def _lock(self, held: contextlib.ExitStack) -> None:
        try:
            self.refuse_foreign_files()
            self.store.make_folder(self.checkpoints)
            self.store.lock(self.path, held)
            steps.clear_leftovers(self.checkpoints)
            self.store.require_saving(self.checkpoints)
        except OSError as error:
            if is_outage(error):
                raise
            raise UsageError(
                f"workdir={str(self.path)!r} cannot be written: {error.strerror or error}. "
                "Choose another, or fix its permissions."
            ) from None
        except InUseError as holder:
            raise UsageError(
                f"workdir={str(self.path)!r} is in use by {holder}. Stop that run, or choose "
                "another workdir."
            ) from None
