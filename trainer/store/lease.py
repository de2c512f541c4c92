"""A lock on a workdir in a bucket, which expires unless its run keeps renewing it.

A run writes an object of its own, then lists the others. Listings are consistent, so of two that
try at once at least one sees the other and steps back. Ages are read off the service's clock.
That object is written once, and renewals go to a second, so that none can undo a removal.
"""

import contextlib
import os
import random
import socket
import threading
import time
import uuid

from etils import epath

from meshfit.console import notice
from meshfit.errors import InUseError, RunError
from meshfit.store import objects

_RENEWAL = ".renewed"


class Lease:
    def __init__(self, workdir: epath.Path, attempt: str) -> None:
        """`attempt` is "LAUNCHER.NUMBER", or empty. A launcher has ended every process of one
        attempt before it makes the next, so their leases need not be waited out."""
        self._workdir, self._folder = workdir, workdir / ".leases"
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
            objects.write(self._folder / self._name, holder.encode())
            times = self._write_times()
            live = self._live_others(times)
            if not live:
                break
            objects.remove(self._folder / self._name)
            if not first_seen:
                notice(f"Waiting up to {self._seconds:g} s for a lease on {self._workdir} to end.")
            for name, written in live.items():
                if first_seen.setdefault(name, written) != written:
                    other = objects.request("cat_file", self._folder / name)
                    raise InUseError(other.decode(errors="replace"))
            time.sleep(random.SystemRandom().uniform(0.5, 1.5))
        for name in times.keys() - {self._name}:
            objects.remove(self._folder / name)
        self._renewed_at = began

    def _write_times(self) -> dict[str, float]:
        return {name: objects.written_at(x) for name, x in objects.listing(self._folder).items()}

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
            objects.write(self._folder / (self._name + _RENEWAL), b"renewed")
            times = self._write_times()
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
                    objects.remove(self._folder / name)
