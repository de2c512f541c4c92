"""A lock on a workdir where there are no file locks. It expires unless its run renews it.

A run writes an object of its own, then lists the others. Listings are consistent, so of two that
try at once at least one sees the other and steps back. Ages are read off the server's clock.
That object is written once, and renewals go to a second, so that none can undo a removal.
"""

import contextlib
import os
import random
import socket
import threading
import time
import uuid
from typing import Protocol

from etils import epath

from meshfit.console import notice
from meshfit.errors import InUseError, RunError

_RENEWAL = ".renewed"
_held: dict[epath.Path, "Lease"] = {}


class Files(Protocol):
    """What a lease needs of a disk or a bucket."""

    def write_file(self, path: epath.Path, content: bytes) -> None: ...
    def remove_file(self, path: epath.Path) -> None: ...
    def write_times(self, folder: epath.Path) -> dict[str, float]: ...


def take(files: Files, workdir: epath.Path, held: contextlib.ExitStack) -> None:
    """Holds a lease on `workdir` until `held` closes."""
    lease = _held[workdir] = Lease(files, workdir, os.environ.get("MESHFIT_ATTEMPT", ""))
    held.callback(_held.pop, workdir)
    held.callback(lease.release)


def require(path: epath.Path) -> None:
    """Raises if `path` is in a folder whose lease this process has held and lost."""
    for folder in path.parents:
        if lease := _held.get(folder):
            lease.require()


class Lease:
    def __init__(self, files: Files, workdir: epath.Path, attempt: str) -> None:
        """`attempt` is "LAUNCHER.NUMBER", or empty. A launcher has ended every process of one
        attempt before it makes the next, so their leases need not be waited out."""
        self._files, self._workdir, self._folder = files, workdir, workdir / ".leases"
        self._seconds = float(os.environ.get("MESHFIT_LEASE_SECONDS", 60))
        self._launcher, _, self._attempt = attempt.partition(".")
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._is_lost = False
        self._acquire()
        threading.Thread(target=self._keep, name="meshfit-lease", daemon=True).start()

    def _acquire(self) -> None:
        """Takes the lease once any other has expired. Raises `InUseError` if another is renewed."""
        first_seen: dict[str, float] = {}
        while True:
            self._name = f"{self._launcher}-{self._attempt}-{uuid.uuid4().hex}"
            began = time.time()
            holder = f"process {os.getpid()} on {socket.gethostname()}"
            self._files.write_file(self._folder / self._name, holder.encode())
            times = self._files.write_times(self._folder)
            live = self._live_others(times)
            if not live:
                break
            self._files.remove_file(self._folder / self._name)
            if not first_seen:
                notice(f"Waiting up to {self._seconds:g} s for a lease on {self._workdir} to end.")
            for name, written in live.items():
                if first_seen.setdefault(name, written) != written:
                    other = (self._folder / name).read_bytes()
                    raise InUseError(other.decode(errors="replace"))
            time.sleep(random.SystemRandom().uniform(0.5, 1.5))
        for name in times.keys() - {self._name}:
            self._files.remove_file(self._folder / name)
        self._renewed_at = began

    def _live_others(self, times: dict[str, float]) -> dict[str, float]:
        """The time of the last renewal of each other lease that has not expired."""
        leases = {
            name: times.get(name + _RENEWAL, written)
            for name, written in times.items()
            if not name.endswith(_RENEWAL)
        }
        now = leases.pop(self._name, 0)  # Without its own, every other counts as live.
        return {n: t for n, t in leases.items() if now - t < self._seconds and not self._is_over(n)}

    def _is_over(self, name: str) -> bool:
        """Whether a lease is from an earlier attempt of this run's own launcher."""
        launcher, _, rest = name.partition("-")
        return bool(launcher) and launcher == self._launcher and rest.split("-")[0] != self._attempt

    def _keep(self) -> None:
        """Renews the lease in the background until it is released."""
        while not self._released.wait(self._seconds / 6):
            with contextlib.suppress(RunError, OSError):  # The next write will try, and say why.
                self._renew()

    def _age(self) -> float:
        return time.time() - self._renewed_at  # A monotonic clock stops in a suspended machine.

    def _renew(self) -> None:
        with self._renewing:
            if self._is_lost or self._released.is_set():
                return
            began = time.time()
            self._files.write_file(self._folder / (self._name + _RENEWAL), b"renewed")
            times = self._files.write_times(self._folder)
            # Whoever takes over removes the old lease, or is about to.
            is_contested = self._age() > self._seconds and bool(self._live_others(times))
            self._is_lost = self._name not in times or is_contested
            self._renewed_at = began

    def require(self) -> None:
        """Raises unless the lease is held. Renews it first if it could expire during a write."""
        if self._age() > self._seconds / 2:
            self._renew()
        if self._is_lost:
            raise RunError(
                f"This run has lost its lease on {self._workdir}: it was removed, or it expired "
                "and another run took over. Nothing more is written. If no other run is there, "
                "run the same command again."
            )

    def release(self) -> None:
        self._released.set()
        if self._age() < self._seconds / 2:  # In an outage it is left to expire.
            with self._renewing, contextlib.suppress(RunError, OSError):
                for name in (self._name, self._name + _RENEWAL):
                    self._files.remove_file(self._folder / name)
