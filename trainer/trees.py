"""Helpers for pytrees of arrays, and the type aliases that the other modules share.

A *path* names an array by its keys, joined with slashes: "blocks/0/up/kernel".
"""

import math
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

PyTree: TypeAlias = Any
Example: TypeAlias = PyTree  # One item of a dataset: an array, or a dict or tuple of arrays.
Batch: TypeAlias = PyTree  # Examples stacked along a new first axis.
Json: TypeAlias = dict[str, Any]
Shaped: TypeAlias = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def keys_of(path: KeyPath) -> tuple[Any, ...]:
    """Converts a JAX key path to plain strings and integers."""
    return tuple(getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path)


def name_of(path: KeyPath) -> str:
    """Converts a JAX key path to a path. Checkpoints store arrays under these."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def path_of(*keys: object) -> str:
    """Joins keys with "/", skipping empty ones."""
    return "/".join(str(key) for key in keys if key != "")


def is_in(module: str, path: str) -> bool:
    """Whether `path` is inside the module at the path `module`. The root module's is empty."""
    return not module or path.startswith(f"{module}/")


def named(tree: PyTree) -> dict[str, Any]:
    """The leaves of a pytree, by path."""
    return {name_of(path): leaf for path, leaf in jax.tree.flatten_with_path(tree)[0]}


def map_named(function: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Like `jax.tree.map`, but calls `function(path, leaf)`."""
    return jax.tree.map_with_path(lambda path, leaf: function(name_of(path), leaf), tree)


def owner_of(name: str, paths: Container[str]) -> str | None:
    """Which parameter, of `paths`, the optimizer's array `name` belongs to, if any.

    Optax keeps its moments in trees shaped like the parameters, so this is the longest suffix.
    """
    keys = name.split("/")
    tails = ("/".join(keys[i:]) for i in range(1, len(keys)))
    return next((tail for tail in tails if tail in paths), None)


def from_host(
    shape: tuple[int, ...], sharding: Sharding, read: Callable[[Any], ArrayLike]
) -> jax.Array:
    """Builds a global array whose shards go straight from `read(index)` to their devices."""
    # The cheapest way to feed devices, but JAX's transfer guard takes it for an accident.
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_callback(shape, sharding, read)


def is_key(array: Shaped) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_offloaded(array: Shaped) -> bool:
    """Whether the array is in host memory."""
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def fetched(tree: PyTree) -> PyTree:
    """Moves any offloaded arrays into device memory. For use in traced code."""
    device = jax.memory.Space.Device
    return jax.tree.map(lambda x: jax.device_put(x, device) if is_offloaded(x) else x, tree)


def total_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def bytes_per_device(tree: PyTree) -> int:
    """The bytes that each device holds of a tree of sharded arrays, real or abstract."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def wide(dtype: DTypeLike) -> np.dtype:
    """The dtype to accumulate `dtype` in: itself, or float32 if that is wider."""
    is_wide = jax.dtypes.issubdtype(dtype, np.inexact) and np.dtype(dtype).itemsize >= 4
    return np.dtype(dtype if is_wide else np.float32)


def total_dtype() -> np.dtype:
    """The dtype of loss weights and metric totals: float64 under x64, or else float32."""
    return jax.dtypes.canonicalize_dtype(float)


def join_rows(*parts: np.ndarray) -> np.ndarray:
    """Batches, one after another. Those from shorter buckets are padded with zeros."""
    shape = np.max([part.shape for part in parts], axis=0)
    pads = ([(0, 0), *((0, n) for n in (shape - part.shape)[1:])] for part in parts)
    return np.concatenate([np.pad(part, pad) for part, pad in zip(parts, pads, strict=True)])


def promotable(value: ArrayLike) -> jax.Array:
    """`value` as an array. JAX promotes float8 to nothing, so that becomes bfloat16, exactly."""
    array = jnp.asarray(value)
    is_tiny = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 2
    return array.astype(jnp.bfloat16) if is_tiny else array
