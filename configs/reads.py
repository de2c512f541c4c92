"""Records which keys of a config the user's code reads."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

# Maps (id(section), key) to the section. The key None means that its keys were listed.
Reads = dict[tuple[int, str | None], Any]
_reads: contextvars.ContextVar[Reads | None] = contextvars.ContextVar("reads", default=None)


@contextlib.contextmanager
def noted() -> Iterator[Reads]:
    """Yields the `Reads` that the `with` block makes on this thread."""
    reads: Reads = {}
    token = _reads.set(reads)
    try:
        yield reads
    finally:
        _reads.reset(token)


def note(section: ConfigDict, key: str | None) -> None:
    if (reads := _reads.get()) is not None:
        reads[id(section), key] = section


def is_noting() -> bool:
    return _reads.get() is not None
