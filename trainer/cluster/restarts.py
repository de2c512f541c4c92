"""Starts a job again after a failure that may pass."""

import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Collection, Sequence

from meshfit.cluster import attempts
from meshfit.cluster.attempts import News
from meshfit.cluster.launch import Launcher

_MOST_FRUITLESS = 3
_LONGEST_PAUSE_SECONDS = 60


def launch(command: Sequence[str], processes: int, cpu_devices: int | None, restarts: int) -> int:
    """Returns the status of the last start."""
    launcher, name = Launcher(command, processes, cpu_devices), uuid.uuid4().hex
    fruitless, pause = 0, 0.5
    for attempt in range(restarts + 1):
        with tempfile.TemporaryDirectory(prefix="meshfit-") as folder:
            status = launcher.run({attempts.NAME: f"{name}.{attempt}", attempts.FOLDER: folder})
            news = os.listdir(folder)
        if not (status and restarts) or launcher.signal:
            break
        fruitless = 0 if News.SAVED in news else fruitless + 1
        if reason := _reason_to_stop(status, news, fruitless, attempt == restarts):
            print(f"meshfit: Not starting again: {reason}.", file=sys.stderr, flush=True)
            break
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if fruitless else 1
        print(
            f"meshfit: Starting again in {pause:g} s (restart {attempt + 1} of {restarts}).",
            file=sys.stderr,
            flush=True,
        )
        until = time.monotonic() + pause
        while time.monotonic() < until and not launcher.signal:
            time.sleep(0.05)
        if launcher.signal:
            return 130 if launcher.signal == signal.SIGINT else os.EX_TEMPFAIL
    return status


def _reason_to_stop(status: int, news: Collection[str], fruitless: int, is_last: bool) -> str:
    if (status == 2 or News.LASTING in news) and News.PASSING not in news:
        return "the same command would fail in the same way"
    if status == 130:
        return "it was interrupted"
    if fruitless == _MOST_FRUITLESS:
        return f"{fruitless} starts in a row have failed with no new checkpoint"
    return "the restarts are used up" if is_last else ""
