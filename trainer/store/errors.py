"""How a store fails."""

import contextlib
import sys
from collections.abc import Iterator

from meshfit.configs.errors import RunError


class InUseError(Exception):
    """Another run holds the lock. The message says which."""


class OutageError(RunError):
    """An object store has not answered for as long as its client keeps trying."""


def is_outage(error: BaseException) -> bool:
    """By gcsfs's own list of what the service documents as transient."""
    if "gcsfs" not in sys.modules:
        return False
    from gcsfs.retry import is_retriable

    return isinstance(error, OutageError) or is_retriable(error)


@contextlib.contextmanager
def outages_explained(path: object) -> Iterator[None]:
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
