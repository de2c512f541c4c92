"""Notes which keys of a config some code reads."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

# By the section's id and the key. The key None stands for the list of its keys.
Reads = dict[tuple[int, str | None], Any]
_reads: contextvars.ContextVar[Reads | None] = contextvars.ContextVar("reads", default=None)


@contextlib.contextmanager
def noted() -> Iterator[Reads]:
    """Gives the sections that are read in the block, on this thread."""
    reads: Reads = {}
    token = _reads.set(reads)
    try:
        yield reads
    finally:
        _reads.reset(token)


def note(section: Any, key: str | None) -> None:
    if (reads := _reads.get()) is not None:
        reads[id(section), key] = section
