"""Moves the optimizer's state between host memory and the devices."""

from typing import Any

import jax

HOST = "pinned_host"


def is_on_host(array: Any) -> bool:
    """For an array, real or abstract, that has a sharding."""
    return array.sharding.memory_kind == HOST


def fetched(tree: Any) -> Any:
    """Traced arrays, all in the devices' own memory."""

    def fetch(array: jax.Array) -> jax.Array:
        is_there = jax.typeof(array).memory_space == jax.memory.Space.Device
        return array if is_there else jax.device_put(array, jax.memory.Space.Device)

    return jax.tree.map(fetch, tree)


def put_back(tree: Any, like: Any) -> Any:
    """Traced arrays, each in the memory that its counterpart in `like` is in."""

    def put(array: jax.Array, old: jax.Array) -> jax.Array:
        space = jax.typeof(old).memory_space
        return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)

    return jax.tree.map(put, tree, like)
