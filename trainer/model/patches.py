"""Replaces attributes of classes and functions for as long as any thread is tracing.

A replacement must behave as the original does for code outside that trace.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

_INHERITED = object()
_lock = threading.Lock()
# By (id of the owner, name): how many traces use the replacement, and what it replaced.
_active: dict[tuple[int, str], tuple[int, Any]] = {}


@contextlib.contextmanager
def patched(owner: Any, name: str, make: Callable[[], Any]) -> Iterator[None]:
    key = id(owner), name
    with _lock:
        own = vars(owner).get(name, _INHERITED) if isinstance(owner, type) else getattr(owner, name)
        users, original = _active.get(key, (0, own))
        if not users:
            setattr(owner, name, make())
        _active[key] = users + 1, original
    try:
        yield
    finally:
        with _lock:
            users, original = _active.pop(key)
            if users > 1:
                _active[key] = users - 1, original
            elif original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def unpatched(owner: Any) -> dict[str, Any]:
    """`vars(owner)` as it is outside any trace."""
    with _lock:
        originals = {name: x for (where, name), (_, x) in _active.items() if where == id(owner)}
        return {name: x for name, x in {**vars(owner), **originals}.items() if x is not _INHERITED}
