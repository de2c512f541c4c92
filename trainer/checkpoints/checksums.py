"""Checksums and digests of arrays, computed on their devices, and the same under any sharding."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from meshfit import trees

Summary = Callable[[jax.Array], jax.Array]
_ZERO = np.uint32(0)
_ELEMENTS_AT_ONCE = 2**22


def _words(array: jax.Array) -> jax.Array:
    """Reinterprets each element's bits as one uint32."""
    if jnp.iscomplexobj(array):
        return _words(array.real) + 3 * _words(array.imag)
    if array.dtype == bool or jax.dtypes.itemsize_bits(array.dtype) < 8:
        array = array.astype(jnp.float32)
    size = min(array.dtype.itemsize, 4)
    words = jax.lax.bitcast_convert_type(array, np.dtype(f"uint{8 * size}")).astype(jnp.uint32)
    return words if words.ndim == array.ndim else words[..., 0] + 3 * words[..., 1]


def _positions(shape: tuple[int, ...]) -> jax.Array:
    """Each element's row-major index. Nothing is flattened, which would all-gather."""
    position = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        position = position * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return position


@jax.jit
def _checksum(array: jax.Array, offset: np.uint32 = _ZERO) -> jax.Array:
    """Returns [checksum, whether all values are finite], as docs/checkpoints.md defines it.

    A change to one element always changes it. `offset` is the index of the first element.
    """
    words, position = _words(array), _positions(array.shape) + offset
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


@jax.jit
def _digest(array: jax.Array) -> jax.Array:
    """Two sums of scrambled elements. A checksum would not do: being linear, it is 0 for any
    constant array of 2**16 elements."""
    mixed = _words(array) + _positions(array.shape) * np.uint32(0x9E3779B1)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(factor)
    lanes, axes = (mixed ^ (mixed >> 16), mixed * (mixed >> 13)), tuple(range(array.ndim))
    totals = jax.lax.reduce(lanes, (_ZERO, _ZERO), lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
    return jnp.stack(totals)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _of_each(function: Summary, arrays: list[jax.Array], whole: Sharding) -> jax.Array:
    sums = [function(trees.fetched(x)) for x in arrays]
    return jax.lax.with_sharding_constraint(jnp.stack(sums), whole)


def _summaries(function: Summary, arrays: Mapping[str, jax.Array]) -> dict[str, list[int]]:
    on_device = [name for name, x in arrays.items() if not trees.is_offloaded(x)]
    rows: dict[str, list[int]] = {}
    # What is offloaded may not fit the devices all at once.
    for names in filter(None, (on_device, *([n] for n in arrays if trees.is_offloaded(arrays[n])))):
        whole = arrays[names[0]].sharding
        if isinstance(whole, NamedSharding):
            whole = NamedSharding(whole.mesh, PartitionSpec())
        found = jax.device_get(_of_each(function, [arrays[name] for name in names], whole))
        rows.update(zip(names, found.tolist(), strict=True))
    return {name: rows[name] for name in arrays}


def checksums(arrays: Mapping[str, jax.Array]) -> tuple[dict[str, int], set[str]]:
    """Returns each array's checksum, and the names of the arrays with a non-finite value."""
    rows = _summaries(_checksum, arrays)
    return {n: row[0] for n, row in rows.items()}, {n for n, row in rows.items() if not row[1]}


def digests(arrays: Mapping[str, jax.Array]) -> dict[str, str]:
    """Text for each array that tells whether two arrays of one shape and dtype are the same."""
    return {name: f"{a:08x}{b:08x}" for name, (a, b) in _summaries(_digest, arrays).items()}


def checksum_on_host(array: np.ndarray, offset: int = 0) -> int:
    """The checksum of a host's array, which goes through one device a small part at a time.

    The checksums of an array's consecutive parts add up, given the `offset` of each.
    """
    flat, starts = array.ravel(), range(0, array.size, _ELEMENTS_AT_ONCE)
    with jax.enable_x64(array.dtype.itemsize > 4), jax.transfer_guard("allow"):
        parts = (
            _checksum(flat[i : i + _ELEMENTS_AT_ONCE], np.uint32((offset + i) % 2**32))
            for i in starts
        )
        return sum(int(np.asarray(part)[0]) for part in parts) % 2**32
