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
    store, key, done = hosts.client(), f"meshfit/failed/{next(_watches)}", threading.Event()

    def reason() -> str | None:
        try:
            return store.key_value_try_get(key)
        except jax.errors.JaxRuntimeError:
            return None

    def watch() -> None:
        while not done.wait(0.5):
            # A host that is about to meet the same error gets the time to raise it itself.
            if (found := reason()) and not done.wait(_GRACE_SECONDS - 1):
                print(f"meshfit: error: {found}", file=sys.stderr, flush=True)
                os._exit(1)

    thread = threading.Thread(target=watch, name="meshfit-watch", daemon=True)
    thread.start()
    try:
        yield
    except BaseException as error:
        if _is_lost_contact(error):
            raise RunError(
                (reason() or "Lost contact with another host, which has died or crashed.")
                + " Run the same command again to resume."
            ) from error
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The first reason stays.
            store.key_value_set(key, f"Host {jax.process_index()} failed: {error!s:.2000}")
        raise
    finally:
        done.set()
        thread.join()


def _is_lost_contact(error: BaseException) -> bool:
    signs = ("Gloo", "NCCL", "Connection closed by peer", "Connection reset", "CoordinationService")
    return any(sign in str(error) for sign in signs) and not isinstance(error, RunError)
