"""Changes to classes, functions and context variables that last for one `with` block."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_INHERITED = object()
_lock = threading.Lock()
# By (id of the owner, name): how many traces use the replacement, and what it replaced.
_active: dict[tuple[int, str], tuple[int, object]] = {}


@contextlib.contextmanager
def set_to(variable: contextvars.ContextVar[Any], value: T) -> Iterator[T]:
    """Sets a context variable for the `with` block, and yields the value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def patched(owner: object, name: str, make: Callable[[], object]) -> Iterator[None]:
    """Replaces an attribute of a class or a function by `make()`, until the last thread leaves.

    Every thread sees the replacement, so outside a trace it must behave as the original does.
    """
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


def unpatched(owner: object) -> dict[str, Any]:
    """`vars(owner)` as it is outside any trace."""
    with _lock:
        originals = {name: x for (where, name), (_, x) in _active.items() if where == id(owner)}
        return {name: x for name, x in {**vars(owner), **originals}.items() if x is not _INHERITED}
