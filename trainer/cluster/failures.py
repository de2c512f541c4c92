"""Ends every host when one fails, instead of leaving them waiting for it."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from types import TracebackType
from typing import NoReturn

import jax

from meshfit.cluster import hosts
from meshfit.cluster.heartbeat import Heartbeat
from meshfit.console import alert
from meshfit.errors import RunError, some_of

_LEAVING_SECONDS = 8  # The longest wait for the others to hear of a failure and print it.
_LINGER_SECONDS = 1
# Process 0 runs the coordinator. Asking JAX for the id would start its backends, which needs
# every host, so it is noted whenever it is known.
_process_id: int | None = None


def leave(status: int, patience: float = _LEAVING_SECONDS) -> NoReturn:
    """Exits without JAX's shutdown, which would wait for hosts that may never come."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if not jax.distributed.is_initialized():
        sys.exit(status)
    with contextlib.suppress(Exception):
        # A launcher may kill the rest once one has gone, so let each print the cause first.
        hosts.client().wait_at_barrier("meshfit/leaving", int(patience * 1000))
    if not _process_id:
        time.sleep(_LINGER_SECONDS)  # JAX aborts any host that outlives the coordinator.
    os._exit(status)


def leave_on_uncaught_errors(process_id: int | None) -> None:
    global _process_id
    _process_id, show = process_id, sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        show(kind, error, traceback)
        leave(130 if isinstance(error, KeyboardInterrupt) else 1)

    sys.excepthook = hook


@contextlib.contextmanager
def failing_together() -> Iterator[Heartbeat | None]:
    """If the `with` block fails on one host, ends the others too, with that host's error."""
    global _process_id
    if hosts.count() == 1:
        yield None
        return
    if _process_id is None:
        _process_id = jax.process_index()
    heartbeat = Heartbeat(_leave_for)
    heartbeat.start()
    try:
        yield heartbeat
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in (os.EX_TEMPFAIL, 128 + signal.SIGTERM):
            raise  # The hosts have agreed to stop.
        if _may_be_a_failed_collective(error) and (cause := _cause_elsewhere(heartbeat, error)):
            raise RunError(f"{cause} Run the same command again to resume.") from error
        heartbeat.write("failure", f"Host {jax.process_index()} failed: {error!s:.2000}")
        raise
    finally:
        heartbeat.done.set()
        heartbeat.join()


def _may_be_a_failed_collective(error: BaseException) -> bool:
    """JAX raises a failed collective as one of these types, but much else too."""
    return type(error) in (jax.errors.JaxRuntimeError, ValueError)


def _leave_for(failure: str) -> NoReturn:
    alert(f"error: {failure}")
    leave(1)


def _cause_elsewhere(heartbeat: Heartbeat, error: BaseException) -> str | None:
    """The failure or death of another host that explains `error`, or None if there is none."""
    if failure := heartbeat.read("failure"):
        return None if str(error)[:2000] in failure else failure
    silent = [host for host, heard in enumerate(heartbeat.listen()) if heard is None]
    if not silent:
        return None
    # With host 0 gone, nobody can be heard.
    which = 0 if jax.process_index() in silent else some_of(silent)
    first_line = str(error).partition("\n")[0]
    return f"Lost contact with another host: host {which} has died or hangs ({first_line:.300})."
