"""Holds back SIGTERM and Ctrl-C until the run can stop at a step."""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from meshfit.cluster import activity
from meshfit.console import in_notebook


class Preempted(SystemExit):
    """`fit` stopped for SIGTERM and saved. Uncaught, it exits with 75 (EX_TEMPFAIL): requeue.

    If it could not save, the status is 143, as for any process that SIGTERM ends.
    """

    def __init__(self, is_saved: bool = True) -> None:
        super().__init__(os.EX_TEMPFAIL if is_saved else 128 + signal.SIGTERM)


class Interrupts:
    signal = 0

    def __init__(self) -> None:
        self._activity = activity.own()
        self._is_breaking_in = False
        self._arrivals: int | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python delivers signals to the main thread only.
            return
        with contextlib.ExitStack() as stack:
            # Handlers wait while Python is in a compiled call, but this pipe is written at once.
            self._arrivals, writing = ends = os.pipe()
            for end in ends:
                stack.callback(os.close, end)
                os.set_blocking(end, False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
            _keep_from_children()
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, self._note)
                stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            yield

    def has_sigterm_come(self) -> bool:
        """Whether a SIGTERM has arrived. Another thread may ask."""
        if self._arrivals is not None:
            with contextlib.suppress(BlockingIOError):
                return signal.SIGTERM in os.read(self._arrivals, 4096)
        return False

    def break_in(self) -> None:
        """From another thread, wakes the main one so that it sees that it is to be cut short."""
        self._is_breaking_in = True
        if self._arrivals is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _note(self, number: int, _: Any) -> None:
        if self._is_breaking_in and number == signal.SIGTERM:
            self._activity.cut_if_wanted()
            return
        self.signal = number
        if number == signal.SIGINT:
            # The system's own handler works even while Python is stuck in a compiled call.
            interactive = in_notebook() or hasattr(sys, "ps1")
            signal.signal(number, signal.default_int_handler if interactive else signal.SIG_DFL)
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping after the steps in flight. Ctrl-C again exits at once.\n")


@functools.cache
def _keep_from_children() -> None:
    """Keeps a signal to a forked child from passing for one to this process."""
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def exception_for(number: int, is_saved: bool) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Preempted(is_saved)
