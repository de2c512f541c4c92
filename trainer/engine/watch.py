"""Calls a trainer's methods, and knows when something that they read has changed since."""

import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from meshfit.configs import reads
from meshfit.configs.defaults import Section, dotted
from meshfit.engine import fingerprints

_ABSENT = object()
# The id of the trainer whose method is running, and the attributes that it has read so far.
_reading: contextvars.ContextVar[tuple[int, set[str]] | None] = contextvars.ContextVar(
    "reading", default=None
)


def note_attribute(owner: Any, name: str) -> None:
    if (reading := _reading.get()) and reading[0] == id(owner):
        reading[1].add(name)


def is_inside_a_method(owner: Any) -> bool:
    return (reading := _reading.get()) is not None and reading[0] == id(owner)


class Watch:
    """Has the methods of `owner`, without a strong reference to it.

    Whatever is made from their results is sound for as long as `changed()` is empty.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self.attributes: set[str] = set()
        self._keys: reads.Reads = {}
        # Ids of objects whose insides do not matter.
        self._known = {id(owner), *map(id, type(owner).__mro__)}
        self._before: dict[Any, Any] = {}
        self._changed: dict[Any, None] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        self.changed()  # Now, since what the call itself changes does not count.
        owner = self._owner()
        token = _reading.set((id(owner), self.attributes))
        try:
            with reads.noted() as keys:
                return getattr(owner, name)(*args)
        finally:
            _reading.reset(token)
            self._keys |= keys
            self._before = self._fingerprints()

    def pass_over(self, *things: Any) -> None:
        """For objects that are kept and read live, and so cannot go stale."""
        self._known.update(map(id, things))
        self._before = self._fingerprints()

    def changed(self) -> list[str]:
        """The attributes and keys through which a change can be reached."""
        now = self._fingerprints()
        self._changed |= {what: None for what, old in self._before.items() if now[what] != old}
        return [
            f"self.{what}"
            if isinstance(what, str)
            else f"config.{dotted(self._keys[what], what[1])}"
            for what in self._changed
        ]

    def _fingerprints(self) -> dict[Any, Any]:
        owner = self._owner()
        values: dict[Any, Any] = {
            name: inspect.getattr_static(owner, name, _ABSENT) for name in self.attributes
        }
        with reads.noted():  # So that a method which is running further out has not read these.
            values |= {what: _value(section, what[1]) for what, section in self._keys.items()}
            return {w: fingerprints.of_everything(x, self._known) for w, x in values.items()}


def _value(section: Section, key: str | None) -> Any:
    return section.keys() if key is None else section.get(key, _ABSENT)
