"""What the processes of one start tell `meshfit launch`, which their status alone cannot."""

import contextlib
import enum
import functools
import os
import sys
from pathlib import Path
from typing import Any

from meshfit.errors import NonFiniteError, UsageError

NAME, FOLDER = "MESHFIT_ATTEMPT", "MESHFIT_ATTEMPT_FOLDER"
_MISTAKES = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


class News(enum.StrEnum):
    SAVED = "saved"
    LASTING = "lasting"  # The failure would come again.
    PASSING = "passing"  # It has the status of a mistake, but a connection or a disk caused it.


def tell(news: News) -> None:
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError):
            Path(folder, news).touch()


def tell_of(error: BaseException) -> None:
    cause = error.__cause__
    if isinstance(error, UsageError) and isinstance(cause, OSError):
        tell(News.LASTING if isinstance(cause, _MISTAKES) else News.PASSING)
    elif isinstance(error, UsageError | NonFiniteError):
        tell(News.LASTING)


@functools.cache
def tell_of_uncaught_errors() -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        tell_of(error)
        show(kind, error, traceback)

    if FOLDER in os.environ:
        sys.excepthook = hook
