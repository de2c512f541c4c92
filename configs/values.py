"""Readers: functions that check a config value or an argument, and return it in a standard form.

A reader raises `ValueError` with what it expected. `read_argument` makes that a `UsageError`.
"""

import math
import numbers
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from meshfit.errors import UsageError

T = TypeVar("T")
Reader = Callable[[Any], T]

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


def read_argument(name: str, value: object, reader: Reader[T]) -> T:
    """Returns `reader(value)`, or raises a `UsageError` about `name`, such as "pack: length"."""
    try:
        return reader(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{name}={value!r:.200} must be {error}.") from None


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and -math.inf < value < math.inf and abs(int(value)) < 2**1023


def whole(least: int, most: float = math.inf) -> Reader[int]:
    def read(value: Any) -> int:
        if not (_is_number(value) and value == int(value) and least <= value <= most):
            limit = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"a whole number {limit}")
        return int(value)

    return read


def number(*, zero: bool = False, below: float = math.inf) -> Reader[float]:
    def read(value: Any) -> float:
        if not (_is_number(value) and 0 <= value < below and (zero or value > 0)):
            lower = "of at least 0" if zero else "above 0"
            upper = f" and below {below}" if below < math.inf else ""
            raise ValueError(f"a number {lower}{upper}")
        return float(value)

    return read


def above(least: float) -> Reader[float]:
    def read(value: Any) -> float:
        if not (_is_number(value) and value > least):
            raise ValueError(f"a number above {least}")
        return float(value)

    return read


def optional(reader: Reader[T]) -> Reader[T | None]:
    def read(value: object) -> T | None:
        try:
            return None if value is None else reader(value)
        except ValueError as error:
            raise ValueError(f"{error}, or None") from None

    return read


def or_auto(reader: Reader[T]) -> Reader[T | str]:
    def read(value: object) -> T | str:
        try:
            return "auto" if isinstance(value, str) and value == "auto" else reader(value)
        except ValueError as error:
            raise ValueError(f"{error}, or 'auto'") from None

    return read


def one_of(*options: str) -> Reader[str]:
    def read(value: Any) -> str:
        if value not in options:
            raise ValueError("one of " + ", ".join(map(repr, options)))
        return value

    return read


def several(reader: Reader[T]) -> Reader[tuple[T, ...]]:
    """A reader of tuples. One bare item counts as a tuple of one, and None as an empty one."""

    def read(value: object) -> tuple[T, ...]:
        if value is None:
            return ()
        items = value if isinstance(value, tuple | list | range) else (value,)
        try:
            return tuple(reader(item) for item in items)
        except ValueError as error:
            raise ValueError(f"a tuple, each item {error}") from None

    return read


def flag(value: object) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("a non-empty string")
    return value


def path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return os.fspath(value)


def class_or_name(value: object) -> type | str:
    if not (isinstance(value, type | str) and value):
        raise ValueError("a class or its name")
    return value


def size(value: Any) -> int:
    """Reads a number of bytes. GB is 10^9 and GiB is 2^30; a bare G is GiB, as in Slurm."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*(?:e\d+)?)\s*([a-z]*)\s*", value.lower())
        if match and (match[2] or "b") in _UNITS:
            value = float(match[1]) * _UNITS[match[2] or "b"]
    # A bare 16 is far more likely to be a forgotten unit than sixteen bytes.
    if not (_is_number(value) and value >= 1000):
        raise ValueError("a size with its unit, such as '16GiB' or '500MB'")
    return int(value)


def groups(value: object) -> tuple[tuple[str, dict[str, Any]], ...]:
    """Reads `optimizer.groups`: (path pattern, options) pairs."""
    readers: dict[str, Reader[float]] = {
        "learning_rate_scale": number(zero=True),
        "weight_decay": number(zero=True),
        "start": whole(0, 2**31 - 1),
    }

    def option(name: str, given: object) -> float:
        if name not in readers:
            raise ValueError(f"with options from {', '.join(readers)}, not {name!r}")
        try:
            return readers[name](given)
        except ValueError as error:
            raise ValueError(f"with {name} {error}") from None

    def group(item: object) -> tuple[str, dict[str, Any]]:
        match item:
            case [str(pattern), options] if pattern and hasattr(options, "items"):
                return pattern, {name: option(name, given) for name, given in options.items()}
        raise ValueError("a pair such as ('encoder', {'learning_rate_scale': 0.1})")

    return several(group)(value)


def rules(value: object) -> tuple[tuple[str, Any], ...]:
    """Reads `strategy.rules`: (path pattern, mesh axes) pairs."""

    def rule(item: Any) -> tuple[str, Any]:
        match item:
            case [str(pattern), str(axis)]:
                return pattern, axis
            case [str(pattern), axes] if not isinstance(axes, numbers.Number | None):
                return pattern, tuple(axes)
        raise ValueError("a (path pattern, axes) pair such as ('*/up/kernel', (None, 'tensor'))")

    return several(rule)(value)
