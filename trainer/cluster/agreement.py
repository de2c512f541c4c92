"""Checks that all hosts hold the same thing. Otherwise each would train a model of its own."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.cluster import hosts
from meshfit.errors import UsageError, some_of

# A few numbers that stand for an array: text that must be equal, a projection, and the norm.
Sketch: TypeAlias = list[Any]
# Processors of two kinds may round a table's last bit differently.
_ROUNDING = 2e-6
_PART = 2**20


def sketch(value: Any) -> Sketch:
    """Sums up a host's array, so that `are_alike` can compare it with another host's."""
    if isinstance(value, jax.Array) and trees.is_key(value):
        value = jax.random.key_data(value)
    array = np.asarray(jax.device_get(value))
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return [f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest():.16}", 0, 0]
    flat, rng = array.ravel(), np.random.default_rng(0)
    projection = squares = 0.0
    exact = hashlib.sha256()
    for start in range(0, flat.size, _PART):
        part = flat[start : start + _PART].astype(np.float64)
        # A mask's huge values would drown the rest, so they are compared as they are.
        is_usual = np.abs(part) < 1e8
        exact.update(np.where(is_usual, 0, np.nan_to_num(part)).tobytes())
        part = np.where(is_usual, part, 0)
        projection += float(part @ rng.uniform(1, 2, part.size))
        squares += float(part @ part)
    return [f"{array.shape} {exact.hexdigest():.16}", projection, math.sqrt(squares)]


def are_alike(a: Sketch | None, b: Sketch | None) -> bool:
    if a is None or b is None:
        return a is b
    return a[0] == b[0] and all(abs(a[i] - b[i]) <= _ROUNDING * 2 * a[2] for i in (1, 2))


def differing(sketches: Mapping[str, Sketch]) -> dict[str, int]:
    """The names whose sketches are not alike on all hosts, each with a host that differs from 0."""
    first, *others = hosts.exchange(dict(sketches))
    return {
        name: host
        for host, other in reversed(list(enumerate(others, start=1)))
        for name in first | other
        if not are_alike(first.get(name), other.get(name))
    }


def refuse(what: str, found: Mapping[str, int], cause: str) -> None:
    """Raises if anything was `found` to differ."""
    if found:
        host = min(found.values())
        raise UsageError(f"Hosts 0 and {host} disagree on {what}: {some_of(found, 4)}. {cause}")


def require_equal(values: Mapping[str, object], fix: str) -> None:
    """Raises on every host unless all give the same `values`."""
    first, *others = hosts.exchange({key: repr(value) for key, value in values.items()})
    for host, other in enumerate(others, start=1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            parts = (
                f"{k} is {first.get(k)} on host 0 but {other.get(k)} on host {host}" for k in keys
            )
            raise UsageError(f"The hosts disagree: {some_of(parts, 4)}. {fix}")
