"""The default config: a `ConfigDict` that refuses a mistyped key as it is set."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from ml_collections import ConfigDict

from meshfit.configs import reads
from meshfit.configs.credentials import LeftOut
from meshfit.configs.keys import KEYS, OPEN_SECTIONS, SECTIONS
from meshfit.errors import UsageError, suggest


class UnknownKeyError(UsageError, AttributeError):
    """A mistyped key. Also an `AttributeError`, which is what a locked `ConfigDict` raises."""

    @classmethod
    def of(cls, key: str) -> "UnknownKeyError":
        known = [*KEYS, *SECTIONS, *OPEN_SECTIONS]
        leaf = {"lr": "learning_rate"}.get(name := key.rpartition(".")[2], name)
        moved = [k for k in known if k.rpartition(".")[2] == leaf]
        hint = f"Did you mean {moved[0]!r}?" if len(moved) == 1 else suggest(key, known)
        return cls(f"The config has no key {key!r}. {hint} Your own keys go under model or data.")


class Section(ConfigDict):
    """A section of the config that records which of its keys are read (see `reads.py`)."""

    _prefix: ClassVar[str] = ""

    def __init__(self, fields: Mapping[str, Any] | None = None, **_: object) -> None:
        # Types are checked by `validate`, which knows that a number may also be None.
        super().__init__(type_safe=False)
        for key, value in (fields or {}).items():
            self[key] = value

    def __getitem__(self, key: str) -> Any:
        reads.note(self, key)
        value = super().__getitem__(key)
        if isinstance(value, LeftOut) and reads.is_noting():
            value.refuse()
        return value

    def __contains__(self, key: str) -> bool:
        reads.note(self, key)
        return super().__contains__(key)

    def keys(self) -> list[str]:
        reads.note(self, None)
        return super().keys()

    def items(self, preserve_field_references: bool = False) -> list[tuple[str, Any]]:
        reads.note(self, None)
        return super().items(preserve_field_references)

    def __iter__(self) -> Iterator[str]:
        reads.note(self, None)
        return super().__iter__()

    def __reduce__(self) -> tuple[object, ...]:
        return _defaults, (dotted(self, None),), vars(self)  # Pickle cannot import the class.


class _Closed(Section):
    """A section that takes only the keys in `KEYS`."""

    def __setitem__(self, key: str, value: object) -> None:
        name = self._prefix + key
        if "." in key:
            head, rest = key.split(".", 1)
            if head not in self:
                raise UnknownKeyError.of(name)
            self[head][rest] = value
        elif name in KEYS:
            if isinstance(value, int) and isinstance(self.get(key), float):
                super().__setitem__(key, None)  # Or ConfigDict would turn the int into a float.
            super().__setitem__(key, value)
        elif name not in SECTIONS and name not in OPEN_SECTIONS:
            raise UnknownKeyError.of(name)
        elif not isinstance(value, Mapping | ConfigDict):
            first = next((k for k in KEYS if k.startswith(name + ".")), name + ".width")
            raise UsageError(f"{name} is a section, not a value. Set a key in it, such as {first}.")
        else:
            section = _defaults(name)
            for inner, item in value.items():
                section[inner] = item
            super().__setitem__(key, section)


@functools.cache
def _section_class(name: str) -> type[Section]:
    """ConfigDict copies itself by calling its class, so the class must know the section's name."""
    base = Section if name in OPEN_SECTIONS else _Closed
    return type("Section", (base,), {"_prefix": name and f"{name}."})


def _defaults(section: str) -> ConfigDict:
    config = _section_class(section)()
    for name in [*KEYS, *SECTIONS, *OPEN_SECTIONS]:
        parent, _, key = name.rpartition(".")
        if parent == section:
            config[key] = KEYS[name].default if name in KEYS else {}
    return config


def default_config() -> ConfigDict:
    """Returns a new config with every key at its default."""
    return _defaults("")


def is_complete(config: object) -> bool:
    """Whether `config` began as `default_config()`."""
    return isinstance(config, _section_class(""))


def dotted(section: Section, key: str | None) -> str:
    """The dotted name of `key` in `section`, or of the section itself if `key` is None."""
    return f"{section._prefix}{key or ''}".rstrip(".")


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value) for every value in a nested config."""
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
