"""Calls a trainer's methods, notes what they read, and tells when any of that has changed."""

import contextvars
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar
from unittest.mock import ANY

from ml_collections import ConfigDict

from meshfit.configs import reads
from meshfit.configs.defaults import Section, dotted
from meshfit.configs.keys import SECTIONS
from meshfit.engine.fingerprints import Fingerprinter
from meshfit.model.constraints import CONSTRAIN

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
_ABSENT = object()
_defaults: set[Callable[..., Any]] = set()
# The watch whose trainer's code is running.
_reading: contextvars.ContextVar["Watch | None"] = contextvars.ContextVar("reading", default=None)


def read_attribute(trainer: object, name: str) -> ConfigDict | None:
    """Notes that an attribute of a trainer is read. Gives what stands in for it, if anything."""
    if (watch := _reading.get()) is None or watch._trainer() is not trainer:
        return None
    if name != "_engine":  # meshfit's own default methods read that.
        watch.attributes.add(name)
    return watch.config if name == "config" else None


def is_inside_a_method(trainer: object) -> bool:
    """Whether meshfit is running one of this trainer's methods."""
    return (watch := _reading.get()) is not None and watch._trainer() is trainer


def default(method: F) -> F:
    """Marks a method of `Trainer` as meshfit's own, for `Watch.overrides`."""
    _defaults.add(method)
    return method


class Watch:
    """Has the methods of a trainer, without a strong reference to it.

    Attributes:
        attributes: Those of the trainer that the methods have read.
        config: What the methods are shown in place of the trainer's config, if anything.
    """

    def __init__(self, trainer: object, is_started: bool = True) -> None:
        """Watches `trainer`. Until it is started, it notes reads but takes no fingerprints."""
        self._trainer, self._is_started = weakref.ref(trainer), is_started
        self.attributes: set[str] = set()
        self.config: ConfigDict | None = None
        self._found: set[str] = set()
        self._keys: reads.Reads = {}
        self._skipped: list[object] = []
        self._before: dict[Any, Any] = {}
        self._changed: dict[Any, None] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self.run(lambda: getattr(self._trainer(), name)(*args))

    def overrides(self, name: str) -> bool:
        """Whether the user has defined this method."""
        return inspect.getattr_static(self._trainer(), name) not in _defaults

    def run(self, function: Callable[[], T]) -> T:
        """Calls anything that may reach the user's code, such as a schedule that a method made."""
        self.changed()  # Now, since what the call itself changes does not count.
        token = _reading.set(self)
        try:
            with reads.noted() as keys:
                return function()
        finally:
            _reading.reset(token)
            self._keys |= keys
            self._before = self._fingerprints()

    def start(self, *skipped: object) -> None:
        """Counts changes from here on. The insides of `skipped` are read live, and do not count."""
        self._is_started = True
        self._skipped += skipped
        self._before = self._fingerprints()

    def absorb(self) -> None:
        """Stops counting what has changed outside the config, such as a cache that was filled."""
        self._before |= {w: x for w, x in self._fingerprints().items() if w in self.attributes}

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

    def keys_read(self) -> set[str]:
        """The dotted keys that the methods have read, and the sections that they have listed."""
        read = ((dotted(section, key), key) for (_, key), section in self._keys.items())
        return {name for name, key in read if name and (key is None or name not in SECTIONS)}

    def _fingerprints(self) -> dict[Any, Any]:
        trainer, values = self._trainer(), dict[Any, Any]()
        for name in self.attributes if self._is_started else ():
            # One that has been deleted, to free its memory, is no change.
            absent = ANY if name in self._found else _ABSENT
            values[name] = inspect.getattr_static(trainer, name, absent)
        if not values:
            return {}
        self._found |= {name for name, value in values.items() if value is not _ABSENT}
        methods = (getattr(x, "__func__", x) for x in values.values())
        home = {
            x.__module__ for x in (*type(trainer).__mro__, *filter(inspect.isfunction, methods))
        }
        home = {
            name for name in home if name != "builtins" and not f"{name}.".startswith("meshfit.")
        }
        fingerprint = Fingerprinter(home, (trainer, CONSTRAIN, *self._skipped), type(trainer))
        with reads.noted():  # So that a method which is running further out has not read these.
            values |= {what: _value(section, what[1]) for what, section in self._keys.items()}
            return {what: fingerprint(value) for what, value in values.items()}


def _value(section: Section, key: str | None) -> Any:
    return section.keys() if key is None else section.get(key, _ABSENT)
