"""Names for the arrays of a pytree, such as "blocks/0/up/kernel"."""

import math
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax
import numpy as np

PyTree = Batch = Example = Any


def keys_of(path: Iterable[Any]) -> tuple[Any, ...]:
    """A JAX key path as plain strings and integers."""
    return tuple(getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path)


def name_of(path: Iterable[Any]) -> str:
    return "/".join(map(str, keys_of(path)))


def path_of(*keys: Any) -> str:
    """The model itself has the empty path."""
    return "/".join(str(key) for key in keys if key != "")


def is_in(module: str, path: str) -> bool:
    return not module or path.startswith(f"{module}/")


def named(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.flatten_with_path(tree)[0]}


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: function(name_of(path), leaf), tree)


def owner_of(name: str, paths: Container[str]) -> str | None:
    """The longest of `paths` that ends `name`, after its first key. Optax keeps its moments in
    trees shaped like the parameters."""
    keys = name.split("/")
    tails = ("/".join(keys[i:]) for i in range(1, len(keys)))
    return next((tail for tail in tails if tail in paths), None)


def from_host(shape: tuple[int, ...], sharding: Any, read: Callable[[Any], Any]) -> jax.Array:
    """A global array whose shards go straight from `read(index)` to their devices."""
    # The cheapest way to feed devices, but JAX's guard takes it for an accident.
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_callback(shape, sharding, read)


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_offloaded(array: Any) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def fetched(tree: Any) -> Any:
    """Traced arrays, all in the devices' own memory."""
    device = jax.memory.Space.Device
    return jax.tree.map(lambda x: jax.device_put(x, device) if is_offloaded(x) else x, tree)


def total_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def bytes_per_device(tree: Any) -> int:
    """What each device holds of arrays, real or abstract, that have shardings."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def wide(dtype: Any) -> Any:
    """The dtype that sums of this one are kept in: itself, or float32 if that is wider."""
    is_wide = jax.dtypes.issubdtype(dtype, np.inexact) and np.dtype(dtype).itemsize >= 4
    return np.dtype(dtype if is_wide else np.float32)


def total_dtype() -> Any:
    """That of weights and totals: float64 if JAX has it enabled, or else float32."""
    return jax.dtypes.canonicalize_dtype(float)


def join_rows(*parts: np.ndarray) -> np.ndarray:
    """Batches, one after another. Those from shorter buckets are padded with zeros."""
    shape = np.max([part.shape for part in parts], axis=0)
    pads = ([(0, 0), *((0, n) for n in (shape - part.shape)[1:])] for part in parts)
    return np.concatenate([np.pad(part, pad) for part, pad in zip(parts, pads, strict=True)])
