"""Holds back SIGTERM and Ctrl-C until the run can stop at a step."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from meshfit.console import in_notebook


class Preempted(SystemExit):
    """`fit` stopped for SIGTERM and saved. Uncaught, it exits with 75 (EX_TEMPFAIL): requeue."""

    def __init__(self) -> None:
        super().__init__(os.EX_TEMPFAIL)


class Interrupts:
    signal = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python delivers signals to the main thread only.
            return
        before = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        self.signal = number
        if number == signal.SIGINT:
            # The system's own handler works even while Python is stuck in a compiled call.
            interactive = in_notebook() or hasattr(sys, "ps1")
            signal.signal(number, signal.default_int_handler if interactive else signal.SIG_DFL)
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping after the steps in flight. Ctrl-C again exits at once.\n")


def exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Preempted()
