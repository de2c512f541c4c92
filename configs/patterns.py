"""Path patterns, as `freeze` and `strategy.rules` use them."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from meshfit.errors import UsageError, some_of


def matches(pattern: str, path: str) -> bool:
    """Whether a shell-style pattern names `path` or a module above it. `*` crosses slashes."""
    pattern = pattern.strip("/")
    return any(fnmatchcase(p, pattern + tail) for p in (path, "/" + path) for tail in ("", "/*"))


def is_selected(patterns: Iterable[str], path: str) -> bool:
    """Whether `select` would return `path`: the last pattern that matches it is not a "!"."""
    found = [pattern for pattern in patterns if matches(pattern.removeprefix("!"), path)]
    return bool(found) and not found[-1].startswith("!")


def select(
    patterns: Iterable[str], paths: Collection[str], key: str, noun: str = "parameter"
) -> set[str]:
    """Returns the `paths` that `patterns` match, applied in order; "!pattern" removes matches.

    A pattern with no match is an error about the config key `key`, which calls a path a `noun`.
    """
    chosen: set[str] = set()
    for pattern in patterns:
        bare = pattern.removeprefix("!")
        found = {path for path in paths if matches(bare, path)}
        if not found:
            guesses = (bare.replace(".", "/"), f"*/{bare}", f"*{bare}*")
            guess = next((g for g in guesses if any(matches(g, path) for path in paths)), None)
            hint = f" Did you mean {guess!r}?" if guess else ""
            raise UsageError(
                f"{key}: {pattern!r} matches no {noun}.{hint} The model has {some_of(paths)}."
            )
        chosen = chosen | found if bare == pattern else chosen - found
    return chosen
