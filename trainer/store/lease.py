"""Keeps a second run out of a folder in a bucket, for as long as the first keeps renewing it.

A run writes an object of its own, then lists the others. Listings are consistent, so of two that
try at once at least one sees the other and steps back. Ages are read off the service's clock.
"""

import contextlib
import os
import random
import socket
import threading
import time
import uuid

from etils import epath

from meshfit.configs.errors import RunError
from meshfit.console import notice
from meshfit.store import objects
from meshfit.store.errors import InUseError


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
        """Waits until another's lease either expires or shows, by a renewal, that its run lives."""
        first_seen: dict[str, float] = {}
        while True:
            self._name = f"{self._launcher}-{self._attempt}-{uuid.uuid4().hex}"
            began = time.time()
            self._write()
            live, expired = self._others()
            if not live:
                break
            objects.remove(self._folder / self._name)
            if not first_seen:
                notice(f"Waiting up to {self._seconds:g} s for a lease on {self._workdir} to end.")
            for name, stamp in live.items():
                if first_seen.setdefault(name, stamp) != stamp:
                    holder = objects.request("cat_file", self._folder / name)
                    raise InUseError(holder.decode(errors="replace"))
            time.sleep(random.SystemRandom().uniform(0.5, 1.5))
        for name in expired:
            objects.remove(self._folder / name)
        self._renewed_at = began

    def _write(self) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        objects.write(self._folder / self._name, holder.encode())

    def _others(self) -> tuple[dict[str, float], list[str]]:
        """When each live one was renewed, and the names of the rest."""
        stamps = {n: objects.written_at(x) for n, x in objects.listing(self._folder).items()}
        now = stamps.pop(self._name, 0)  # Without its own, every other counts as live.
        live = {n: t for n, t in stamps.items() if now - t < self._seconds and not self._is_over(n)}
        return live, [name for name in stamps if name not in live]

    def _is_over(self, name: str) -> bool:
        launcher, _, rest = name.partition("-")
        return bool(launcher) and launcher == self._launcher and rest.split("-")[0] != self._attempt

    def _keep(self) -> None:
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
            # Whoever takes over removes the old lease.
            if self._name not in objects.listing(self._folder):
                self._is_lost = True
                return
            self._write()
            if self._age() > self._seconds and self._others()[0]:
                self._is_lost = True
            self._renewed_at = began

    def require(self) -> None:
        """Raises unless it is held, with time in hand for a write."""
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
                objects.remove(self._folder / self._name)
