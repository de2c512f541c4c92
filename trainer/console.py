"""Prints from the lead host only, without tearing the progress bar."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from tqdm import tqdm

_is_lead: Callable[[], bool] | None = None


def print_only_if(is_lead: Callable[[], bool]) -> None:
    """Silences `say` and `notice` on the hosts where `is_lead()` is false."""
    global _is_lead
    _is_lead = is_lead


class Bar(tqdm):
    monitor_interval = 0  # Its thread would outlive the run.


def say(text: str) -> None:
    """Prints progress or a result on standard output."""
    _write(text, sys.stdout)


def notice(text: str) -> None:
    """Prints something that meshfit decided for the user, on standard error."""
    _write(text, sys.stderr)


def alert(text: str) -> None:
    """Prints "meshfit: text" on standard error at once, whichever host this is."""
    print(f"meshfit: {text}", file=sys.stderr, flush=True)


def _write(text: str, stream: TextIO) -> None:
    if _is_lead is None or _is_lead():
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = text.encode(encoding, "replace").decode(encoding)
        # A closed pipe, as after `| head`, is no reason to lose a run.
        with contextlib.suppress(BrokenPipeError):
            Bar.write(text, file=stream, nolock=True)
            stream.flush()


def in_notebook() -> bool:
    return "ipykernel" in sys.modules or "google.colab" in sys.modules


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Drops the log messages of Orbax, TFDS and gcsfs. Their failures still raise."""

    def keep(record: logging.LogRecord) -> bool:
        return not any(x in record.pathname for x in ("orbax", "tensorflow_datasets", "gcsfs"))

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("absl", "gcsfs")):
            logger.addFilter(keep)
            stack.callback(logger.removeFilter, keep)
        yield


def is_closed_loop(error: BaseException | None) -> bool:
    return isinstance(error, RuntimeError) and str(error) == "Event loop is closed"


@functools.cache
def quiet_abandoned_transfers() -> None:
    """Hides the tracebacks of the reads and writes that Orbax abandons when one of them fails.

    They are printed as late as the exit, so these filters are never removed.
    """
    report = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        code = getattr(unraisable.object, "cr_code", None)
        # TensorStore, reporting a write to the event loop that Orbax has closed.
        is_late = unraisable.object is None and is_closed_loop(unraisable.exc_value)
        if not (is_late or (code and "orbax" in code.co_filename)):
            report(unraisable)

    sys.unraisablehook = hook
    # asyncio's "Task exception was never retrieved", which names the task's source file.
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())
