"""A thread on each host that publishes what the host is doing, and watches for others' failures."""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable
from typing import Any

import jax

from meshfit.cluster import activity, hosts
from meshfit.console import alert

_OWN_ERROR_SECONDS = 2  # A host about to meet the same error has this long to raise it itself.
_SILENT_SECONDS = 12
_numbers = itertools.count()


class Heartbeat(threading.Thread):
    def __init__(self, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is called with the message that another host writes under "failure"."""
        super().__init__(name="meshfit-heartbeat", daemon=True)
        self.done = threading.Event()
        self.folder = f"meshfit/watch/{next(_numbers)}"
        self._store, self._on_failure, self._activity = hosts.client(), on_failure, activity.own()
        self._host, self._hosts = jax.process_index(), hosts.count()
        self._heard: dict[int, tuple[tuple[int, str, float], float]] = {}

    def read(self, key: str) -> Any:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return json.loads(self._store.key_value_try_get(f"{self.folder}/{key}"))
        return None

    def write(self, key: str, value: object, again: bool = False) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._store.key_value_set(f"{self.folder}/{key}", json.dumps(value), again)

    def listen(self) -> list[tuple[str, float] | None]:
        """Listens for 2.5 s. Returns each host's (activity, seconds), or None if it is silent."""
        before = self._beats()
        time.sleep(2.5)
        after = self._beats()
        return [
            (after[host][1], after[host][2]) if after.get(host, ()) > before.get(host, ()) else None
            for host in range(self._hosts)
        ]

    def last_heard(self) -> list[tuple[str, float]]:
        """The (activity, seconds) of each host that has spoken lately. It does not wait."""
        now = time.monotonic()
        for host, beat in self._beats().items():
            if beat != self._heard.get(host, (None,))[0]:
                self._heard[host] = beat, now
        return [beat[1:] for beat, when in self._heard.values() if now - when < _SILENT_SECONDS]

    def _beats(self) -> dict[int, tuple[int, str, float]]:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            found = self._store.key_value_dir_get(f"{self.folder}/beat")
            return {int(key.rpartition("/")[2]): tuple(json.loads(x)) for key, x in found}
        return {}

    def run(self) -> None:
        neighbour, heard, silence = (self._host + 1) % self._hosts, None, 0
        for beat in itertools.count():
            if self.done.wait(1):
                return
            if (failure := self.read("failure")) and not self.done.wait(_OWN_ERROR_SECONDS):
                self._on_failure(failure)
            self.write(f"beat/{self._host}", [beat, *self._activity.now()], again=True)
            last, heard = heard, self.read(f"beat/{neighbour}")
            silence = silence + 1 if heard == last else 0
            # Only a warning, as it may just be busy. JAX's own heartbeat decides that it is dead.
            if silence == _SILENT_SECONDS:
                alert(
                    f"warning: Host {neighbour} has been silent for {silence} s. If it has died, "
                    "JAX will now end this host; the same command then resumes."
                )
