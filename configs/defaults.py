"""The default config: a `ConfigDict` that refuses a mistyped key as it is set."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from ml_collections import ConfigDict

from meshfit.configs.errors import UsageError, suggest
from meshfit.configs.keys import KEYS, OPEN_SECTIONS, SECTIONS


class UnknownKeyError(UsageError, AttributeError):
    """Also an `AttributeError`, which is what a locked `ConfigDict` raises."""

    @classmethod
    def of(cls, key: str) -> "UnknownKeyError":
        known = [*KEYS, *SECTIONS, *OPEN_SECTIONS]
        leaf = {"lr": "learning_rate"}.get(name := key.rpartition(".")[2], name)
        moved = [k for k in known if k.rpartition(".")[2] == leaf]
        hint = f"Did you mean {moved[0]!r}?" if len(moved) == 1 else suggest(key, known)
        return cls(f"The config has no key {key!r}. {hint} Your own keys go under model or data.")


class _Section(ConfigDict):
    _prefix: ClassVar[str] = ""

    def __init__(self, fields: Any = None, **_: Any) -> None:
        # Types are checked by `validate`, which knows that a number may also be None.
        super().__init__(type_safe=False)
        for key, value in (fields or {}).items():
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        name = self._prefix + key
        fields: Any = self._fields
        if "." in key:
            head, rest = key.split(".", 1)
            if head not in self:
                raise UnknownKeyError.of(name)
            self[head][rest] = value
        elif name in KEYS and isinstance(fields.get(key), float):
            fields[key] = value  # ConfigDict would turn an int into the float that it replaces.
        elif name in KEYS:
            super().__setitem__(key, value)
        elif name not in SECTIONS and name not in OPEN_SECTIONS:
            raise UnknownKeyError.of(name)
        elif not isinstance(value, Mapping | ConfigDict):
            first = next((k for k in KEYS if k.startswith(name + ".")), name + ".width")
            raise UsageError(f"{name} is a section, not a value. Set a key in it, such as {first}.")
        else:
            section = _defaults(name) if name in SECTIONS else ConfigDict(type_safe=False)
            for inner, item in value.items():
                section[inner] = item
            fields[key] = section


class _Root(_Section):
    def __getitem__(self, key: str) -> Any:
        if key in ("steps", "epochs"):
            object.__setattr__(self, "_length_reads", length_reads(self) + 1)
        return super().__getitem__(key)


def is_complete(config: object) -> bool:
    """Whether `config` began as `default_config()`."""
    return isinstance(config, _Root)


def length_reads(config: ConfigDict) -> int:
    """How often `steps` or `epochs` was read. Traced code that read neither is still valid
    after the user raises them."""
    return vars(config).get("_length_reads", 0)


class _Strategy(_Section):
    _prefix = "strategy."


class _Optimizer(_Section):
    _prefix = "optimizer."


class _Checkpoint(_Section):
    _prefix = "checkpoint."


class _Loader(_Section):
    _prefix = "loader."


class _Profile(_Section):
    _prefix = "profile."


def _defaults(section: str) -> ConfigDict:
    config = next(c for c in _Section.__subclasses__() if c._prefix.rstrip(".") == section)()
    for name in [*KEYS, *SECTIONS, *OPEN_SECTIONS]:
        parent, _, key = name.rpartition(".")
        if parent == section:
            config[key] = KEYS[name].default if name in KEYS else {}
    return config


def default_config() -> ConfigDict:
    """A fresh config with every key at its default."""
    return _defaults("")


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a config with its dotted key."""
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
