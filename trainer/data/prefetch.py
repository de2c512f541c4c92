"""Reads ahead on a thread, so that the devices do not wait for data."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import TypeVar

from meshfit.cluster import activity

T = TypeVar("T")
_AHEAD = 2


@contextlib.contextmanager
def prefetched(items: Iterator[T], cancelled: threading.Event) -> Iterator[Iterator[T]]:
    """Yields an iterator that reads `items` ahead. An error is raised in its item's place."""
    ready: queue.Queue[tuple[T | None, BaseException | None]] = queue.Queue(_AHEAD)

    def produce() -> None:
        try:
            for item in items:
                ready.put((item, None))
                if cancelled.is_set():
                    return
            ready.put((None, None))
        except BaseException as error:
            ready.put((None, error))

    def consume() -> Iterator[T]:
        while True:
            item, error = _wait_for(ready)
            if error:
                raise error
            if item is None:
                return
            yield item

    thread = threading.Thread(target=produce, name="meshfit-prefetch", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        cancelled.set()
        # Make room for the thread's last item. A source that hangs is not waited for long.
        for _ in range(2):
            while not ready.empty():
                ready.get_nowait()
            thread.join(timeout=2.5)
        ready.queue.clear()


def _wait_for(ready: queue.Queue[T]) -> T:
    with activity.doing(activity.Doing.DATA):
        while True:
            try:
                return ready.get(timeout=0.5)
            except queue.Empty:
                activity.own().cut_if_wanted()
