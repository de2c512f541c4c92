"""Checksums of arrays, computed on their devices, and the same under any sharding."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from meshfit import trees


def _words(array: jax.Array) -> jax.Array:
    """Reinterprets each element's bits as one uint32."""
    if jnp.iscomplexobj(array):
        return _words(array.real) + 3 * _words(array.imag)
    if array.dtype == bool or jax.dtypes.itemsize_bits(array.dtype) < 8:
        array = array.astype(jnp.float32)
    size = min(array.dtype.itemsize, 4)
    words = jax.lax.bitcast_convert_type(array, np.dtype(f"uint{8 * size}")).astype(jnp.uint32)
    return words if words.ndim == array.ndim else words[..., 0] + 3 * words[..., 1]


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """Returns [checksum, whether all values are finite], as docs/checkpoints.md defines it.

    A change to one element always changes it. Nothing is flattened, which would all-gather.
    """
    words = _words(array)
    position = jnp.zeros(array.shape, jnp.uint32)
    for axis, size in enumerate(array.shape):
        position = position * np.uint32(size) + jax.lax.broadcasted_iota(
            jnp.uint32, array.shape, axis
        )
    weights = (2 * position + 1) * np.uint32(0x9E3779B1)
    inexact = jnp.issubdtype(array.dtype, jnp.inexact)
    finite = jnp.isfinite(array) if inexact else jnp.ones(array.shape, bool)
    # One pass for both. On a CPU, two separate reductions each write out their whole input first.
    totals = jax.lax.reduce(
        ((words ^ (words >> 16)) * weights, finite.astype(jnp.uint32)),
        (np.uint32(0), np.uint32(1)),
        lambda a, b: (a[0] + b[0], a[1] & b[1]),
        tuple(range(array.ndim)),
    )
    return jnp.stack(totals)


@functools.partial(jax.jit, static_argnums=1)
def _checksums(arrays: list[jax.Array], replicated: NamedSharding) -> jax.Array:
    sums = [_checksum(trees.fetched(x)) for x in arrays]
    return jax.lax.with_sharding_constraint(jnp.stack(sums), replicated)


def checksums(arrays: Mapping[str, jax.Array]) -> tuple[dict[str, int], set[str]]:
    """Returns each array's checksum, and the names of the arrays with a non-finite value."""
    mesh = next(iter(arrays.values())).sharding.mesh  # type: ignore[attr-defined]
    replicated, rows = NamedSharding(mesh, PartitionSpec()), dict[str, np.ndarray]()
    on_device = [name for name, x in arrays.items() if not trees.is_offloaded(x)]
    # What is offloaded may not fit the devices all at once.
    for names in (on_device, *([name] for name, x in arrays.items() if trees.is_offloaded(x))):
        found = jax.device_get(_checksums([arrays[name] for name in names], replicated))
        rows.update(zip(names, found, strict=True))
    sums = {name: int(rows[name][0]) for name in arrays}
    return sums, {name for name, (_, finite) in rows.items() if not finite}
