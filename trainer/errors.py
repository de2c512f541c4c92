"""The errors that meshfit raises on purpose, and helpers that word them."""

import contextlib
import difflib
import sys
from collections.abc import Iterable, Iterator


class UsageError(ValueError):
    """A mistake in the config, the data or the user's code. The message says how to fix it."""


class RunError(RuntimeError):
    """A correct program could not go on: the loss diverged, a save failed, memory ran out."""


class NonFiniteError(RunError):
    """Training reached a NaN or an infinity, and a restart would reach it again."""


class InUseError(Exception):
    """Another run holds the workdir's lock. The message says which."""


class OutageError(RunError):
    """An object store has not answered for as long as its client keeps trying."""


def is_outage(error: BaseException) -> bool:
    """Whether `error` is a failure of Cloud Storage that gcsfs lists as transient."""
    if "gcsfs" not in sys.modules:
        return False
    from gcsfs.retry import is_retriable

    return isinstance(error, OutageError) or is_retriable(error)


@contextlib.contextmanager
def outages_explained(path: object) -> Iterator[None]:
    """Turns an outage in the `with` block into an `OutageError` that names `path`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutageError) or not is_outage(error):
            raise
        raise OutageError(
            f"{path} could not be reached, though the request was retried for half a minute "
            f"({type(error).__name__}: {error!s:.300}). The checkpoints are intact. Run the same "
            "command again once it is back."
        ) from error


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to `word`, or else lists them."""
    options = sorted(options)
    if near := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {some_of(options, 30)}." if options else "There are none to choose from."


def some_of(items: Iterable[object], most: int = 8) -> str:
    """Joins the first `most` items with commas, and says how many were left out."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
