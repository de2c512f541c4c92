"""Calls a trainer's methods, and knows when something that they read has changed since."""

import contextvars
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar
from unittest.mock import ANY

from meshfit.configs import reads
from meshfit.configs.defaults import Section, dotted
from meshfit.engine import fingerprints

F = TypeVar("F", bound=Callable[..., Any])
_ABSENT = object()
_defaults: set[Callable[..., Any]] = set()
# The watch whose trainer's code is running.
_reading: contextvars.ContextVar["Watch | None"] = contextvars.ContextVar("reading", default=None)


def read_attribute(owner: Any, name: str) -> Any:
    """Notes the read. Gives what stands in for the attribute, if anything does."""
    if (watch := _reading.get()) is None or watch._owner() is not owner:
        return None
    watch.attributes.add(name)
    return watch.config if name == "config" else None


def is_inside_a_method(owner: Any) -> bool:
    return (watch := _reading.get()) is not None and watch._owner() is owner


def default(method: F) -> F:
    """Marks a method as meshfit's own, for `Watch.overrides`."""
    _defaults.add(method)
    return method


class Watch:
    """Has the methods of `owner`, without a strong reference to it.

    Whatever is made from their results is sound for as long as `changed()` is empty.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self.attributes: set[str] = set()
        self._found: set[str] = set()
        self._keys: reads.Reads = {}
        # Ids of objects whose insides do not matter.
        self._known = {id(owner)}
        # What its methods are shown in place of the owner's config, if that is no longer its own.
        self.config: Any = None
        self._before: dict[Any, Any] = {}
        self._changed: dict[Any, None] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self.run(lambda: getattr(self._owner(), name)(*args))

    def overrides(self, name: str) -> bool:
        return inspect.getattr_static(self._owner(), name) not in _defaults

    def run(self, function: Callable[[], Any]) -> Any:
        """Also for code that calls what the methods left behind, such as a schedule."""
        self.changed()  # Now, since what the call itself changes does not count.
        token = _reading.set(self)
        try:
            with reads.noted() as keys:
                return function()
        finally:
            _reading.reset(token)
            self._keys |= keys
            self._before = self._fingerprints()

    def absorb(self) -> None:
        """Takes what has changed outside the config for a side effect, as of a cache."""
        now = self._fingerprints()
        self._before |= {name: now[name] for name in self.attributes}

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
        values: dict[Any, Any] = {}
        for name in self.attributes:
            # One that has been deleted, to free its memory, is no change.
            absent = ANY if name in self._found else _ABSENT
            values[name] = inspect.getattr_static(owner, name, absent)
        self._found |= {name for name, value in values.items() if value is not _ABSENT}
        with reads.noted():  # So that a method which is running further out has not read these.
            values |= {what: _value(section, what[1]) for what, section in self._keys.items()}
            return {
                w: fingerprints.of_everything(x, self._known, type(owner).__mro__)
                for w, x in values.items()
            }


def _value(section: Section, key: str | None) -> Any:
    return section.keys() if key is None else section.get(key, _ABSENT)
