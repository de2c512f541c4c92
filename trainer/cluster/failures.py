"""Ends every host when one fails, instead of leaving them waiting for it."""

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

from meshfit.cluster import hosts
from meshfit.configs.errors import RunError

_GRACE_SECONDS = 3
_SILENT_SECONDS = 12
_watches = itertools.count()


def leave(status: int) -> NoReturn:
    """Exits after a failure. A normal exit would wait for hosts that may never come."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if not jax.distributed.is_initialized():
        sys.exit(status)
    with contextlib.suppress(Exception):
        # If all failed alike, let each say so before the coordinator goes.
        hosts.client().wait_at_barrier("meshfit/leaving", _GRACE_SECONDS * 1000)
        time.sleep(0.2)
    os._exit(status)


def leave_on_uncaught_errors() -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        leave(130 if isinstance(error, KeyboardInterrupt) else 1)

    sys.excepthook = hook


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on one host, the others, which would hang in it, exit with its reason."""
    if hosts.count() == 1:
        yield
        return
    watch = _Watch()
    watch.start()
    try:
        yield
    except BaseException as error:
        if _is_lost_contact(error):
            cause = watch.read("failure") or "Lost contact with another host, which has died."
            raise RunError(f"{cause} Run the same command again to resume.") from error
        watch.write("failure", f"Host {jax.process_index()} failed: {error!s:.2000}")
        raise
    finally:
        watch.done.set()
        watch.join()


class _Watch(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="meshfit-watch", daemon=True)
        self.done = threading.Event()
        self._store, self._folder = hosts.client(), f"meshfit/watch/{next(_watches)}"
        self._host, self._neighbour = jax.process_index(), (jax.process_index() + 1) % hosts.count()

    def read(self, key: str) -> str | None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return self._store.key_value_try_get(f"{self._folder}/{key}")
        return None

    def write(self, key: str, value: str, again: bool = False) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._store.key_value_set(f"{self._folder}/{key}", value, allow_overwrite=again)

    def run(self) -> None:
        heard: str | None = None
        silence = 0
        for beat in itertools.count():
            if self.done.wait(1):
                return
            # A host that is about to meet the same error gets the time to raise it itself.
            if (failure := self.read("failure")) and not self.done.wait(_GRACE_SECONDS - 1):
                print(f"meshfit: error: {failure}", file=sys.stderr, flush=True)
                os._exit(1)
            self.write(f"beat/{self._host}", str(beat), again=True)
            last, heard = heard, self.read(f"beat/{self._neighbour}")
            silence = silence + 1 if heard == last else 0
            # Only a word of warning: it may just be busy. JAX's heartbeat is the one that decides.
            if silence == _SILENT_SECONDS:
                print(
                    f"meshfit: warning: Host {self._neighbour} has been silent for {silence} s. If "
                    "it has died, JAX will now end this host; the same command then resumes.",
                    file=sys.stderr,
                    flush=True,
                )


def _is_lost_contact(error: BaseException) -> bool:
    signs = ("Gloo", "NCCL", "Connection closed by peer", "Connection reset", "CoordinationService")
    return any(sign in str(error) for sign in signs) and not isinstance(error, RunError)
