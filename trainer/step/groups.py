"""The entry of `optimizer.groups` that applies to a parameter."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from meshfit.configs.patterns import matches


@dataclasses.dataclass(frozen=True)
class Group:
    pattern: str  # Empty for the parameters that are in none.
    weight_decay: float
    learning_rate_scale: float = 1.0
    start: int = 0

    def scaled(self, array: jax.Array) -> jax.Array:
        return array if self.learning_rate_scale == 1 else array * self.learning_rate_scale

    def once_started(self, now: Any, array: jax.Array) -> jax.Array:
        """Zeros until `start` steps are done."""
        return jnp.where(now >= self.start, array, 0) if self.start else array


def group_of(options: ConfigDict, path: str) -> Group:
    found = (pair for pair in options.groups if matches(pair[0], path))
    pattern, own = next(found, ("", {}))
    return Group(pattern, **{"weight_decay": options.weight_decay, **own})
