"""Finds a strategy by name: registered, an entry point, or `"module:Class"`."""

import warnings
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from typing import TypeVar

import jax
from ml_collections import ConfigDict

from meshfit.configs.class_names import name_of, resolve
from meshfit.configs.keys import KEYS
from meshfit.errors import UsageError, some_of, suggest
from meshfit.strategies.contract import Strategy

S = TypeVar("S", bound=type[Strategy])
# The strategies that meshfit ships, and the one of them that holds the least on a device.
BUILT_IN, LEANEST = ("jit", "pmap", "zero1", "fsdp"), "fsdp"
_registered: dict[str, type[Strategy]] = {}


def register(name: str) -> Callable[[S], S]:
    """A class decorator that makes a strategy available as `strategy.name = name`."""
    if not isinstance(name, str):
        raise UsageError('register needs a name: write @register("my_strategy").')

    def add(cls: S) -> S:
        # Running a notebook cell again defines the same class anew, which is no clash.
        if name == "auto" or name_of(_registered.get(name, cls)) != name_of(cls):
            raise UsageError(f"The strategy name {name!r} is taken. Register under another.")
        _registered[name] = cls
        return cls

    return add


def find(name: str | type) -> type[Strategy]:
    """The class that `strategy.name` stands for."""
    found = (_registered.get(name) or _import(name)) if isinstance(name, str) else name
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise UsageError(
            f"strategy.name={name!r} is not a subclass of meshfit.strategies.Strategy."
        )
    return found


def _import(name: str) -> object:
    if ":" in name:
        return resolve(name, "strategy.name")
    points = metadata.entry_points(group="meshfit.strategies")
    if name in points.names:
        return resolve(points[name].value, "strategy.name")
    hint = suggest(name, [*_registered, *points.names, "auto"])
    raise UsageError(f"strategy.name={name!r} is not a known strategy. {hint}")


def pick_devices(ids: Sequence[int]) -> list[jax.Device]:
    """The devices with these ids, or all, with each host's together."""
    available = {device.id: device for device in jax.devices()}
    if unknown := [i for i in ids if i not in available]:
        raise UsageError(
            f"strategy.devices={tuple(ids)} names device {unknown[0]}, but the ids here are "
            f"{some_of(available, 16)}. Use those, or ask for virtual ones with --cpu-devices."
        )
    return sorted((available[i] for i in ids or available), key=lambda d: (d.process_index, d.id))


def make_strategy(options: ConfigDict, devices: Sequence[jax.Device] | None = None) -> Strategy:
    """The strategy that `config.strategy` asks for."""
    return find(options.name)(devices or pick_devices(options.devices), options)


def warn_of_unused_options(strategy: Strategy, read: Collection[str | None]) -> None:
    """Warns of each option that is set and has no effect. `read` has those the strategy read."""
    for key, value in strategy.options.items():
        if key in ("name", "devices", "memory") or value == KEYS[f"strategy.{key}"].default:
            continue
        if key not in read or key in strategy.unused_options():
            warnings.warn(
                f"strategy.{key}={value!r} has no effect under {type(strategy).__name__}. Use "
                f"strategy.name={LEANEST!r}, or leave it unset.",
                stacklevel=1,
            )


def is_mapped(name: str | type) -> bool:
    """Whether a strategy runs the step on each device's own rows, as pmap does."""
    return name != "auto" and find(name).axis_name is not None
