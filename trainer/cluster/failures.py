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

_OWN_ERROR_SECONDS = 2  # A host about to meet the same error has this long to raise it itself.
_LEAVING_SECONDS = 8  # The longest wait for the others to hear of a failure and print it.
_LAST_OUT_SECONDS = 1
_SILENT_SECONDS = 12
_watches = itertools.count()
# Process 0 runs the coordinator. Asking JAX for the id would start its backends, which needs
# every host, so it is noted whenever it is known.
_process_id: int | None = None


def leave(status: int) -> NoReturn:
    """Exits after a failure. A normal exit would wait for hosts that may never come."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if not jax.distributed.is_initialized():
        sys.exit(status)
    with contextlib.suppress(Exception):
        # A launcher may kill the rest once one has gone, so let each print the cause first.
        hosts.client().wait_at_barrier("meshfit/leaving", _LEAVING_SECONDS * 1000)
    if not _process_id:
        time.sleep(_LAST_OUT_SECONDS)  # JAX aborts any host that outlives the coordinator.
    os._exit(status)


def leave_on_uncaught_errors(process_id: int | None) -> None:
    global _process_id
    _process_id, show = process_id, sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        leave(130 if isinstance(error, KeyboardInterrupt) else 1)

    sys.excepthook = hook


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on one host, the others, which would hang in it, exit with its reason."""
    global _process_id
    if hosts.count() == 1:
        yield
        return
    if _process_id is None:
        _process_id = jax.process_index()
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
            if (failure := self.read("failure")) and not self.done.wait(_OWN_ERROR_SECONDS):
                print(f"meshfit: error: {failure}", file=sys.stderr, flush=True)
                leave(1)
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
