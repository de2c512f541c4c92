"""The errors that meshfit raises on purpose. They sit here so that every layer can use them."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in the config, the data or the user's code. The message says how to fix it."""


class RunError(RuntimeError):
    """A correct program could not go on: the loss diverged, a save failed, memory ran out."""


class NonFiniteError(RunError):
    """Training came to a NaN or an infinity, and would again."""


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to `word`, or else lists them."""
    options = sorted(options)
    if near := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {some_of(options, 30)}." if options else "There are none to choose from."


def some_of(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many were left out."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
