"""Lets a job's processes report `meshfit launch` whether a restart could help.

An *attempt* is one start of the job. Events are empty files in a folder that the launcher makes.
"""

import contextlib
import enum
import functools
import os
import sys
from pathlib import Path
from types import TracebackType

from meshfit.errors import NonFiniteError, UsageError

NAME, FOLDER = "MESHFIT_ATTEMPT", "MESHFIT_ATTEMPT_FOLDER"
_MISTAKES = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


class Event(enum.StrEnum):
    SAVED = "saved"
    PERMANENT = "permanent"  # The failure would come again.
    TRANSIENT = (
        "transient"  # It exits as a user's mistake does, but a connection or a disk caused it.
    )


def report(event: Event) -> None:
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError):
            Path(folder, event).touch()


def report_error(error: BaseException) -> None:
    cause = error.__cause__
    if isinstance(error, UsageError) and isinstance(cause, OSError):
        report(Event.PERMANENT if isinstance(cause, _MISTAKES) else Event.TRANSIENT)
    elif isinstance(error, UsageError | NonFiniteError):
        report(Event.PERMANENT)


@functools.cache
def report_uncaught_errors() -> None:
    show = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        report_error(error)
        show(kind, error, traceback)

    if FOLDER in os.environ:
        sys.excepthook = hook
