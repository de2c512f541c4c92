"""The gradient's norm, over the whole range of its numbers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees

# Each sum is several kernels to compile, so many small arrays of one shape are summed as one.
_MANY, _SMALL = 16, 2**14


def squares(arrays: Sequence[jax.Array], shrunk: bool = False) -> jax.Array:
    """Each array's sum of squares. If `shrunk`, scaled so that no finite element overflows."""
    dtype = jnp.finfo(jnp.result_type(*{trees.wide(x.dtype) for x in arrays})).dtype

    def squared(array: jax.Array) -> jax.Array:
        size = jnp.abs(array.astype(trees.wide(array.dtype))).astype(dtype)
        # The maximum keeps XLA from squaring first and scaling afterwards.
        return (jnp.maximum(size * _shrink(dtype), jnp.finfo(dtype).tiny) if shrunk else size) ** 2

    alike: dict[Any, list[int]] = {}
    for i, array in enumerate(arrays):
        alike.setdefault((array.shape, array.dtype) if array.size <= _SMALL else i, []).append(i)
    groups = [group for group in alike.values() if len(group) >= _MANY]
    alone = sorted(i for group in alike.values() if len(group) < _MANY for i in group)
    sums = [squared(arrays[i]).sum()[None] for i in alone]
    for group in groups:
        stacked = jnp.stack([arrays[i] for i in group])
        sums.append(squared(stacked).sum(range(1, stacked.ndim)))
    joined = jnp.concatenate(sums)
    return joined[np.argsort(np.concatenate([alone, *groups]))] if groups else joined


def from_squares(plain: jax.Array, shrunk: jax.Array) -> jax.Array:
    large = jnp.sqrt(shrunk.sum()) / _shrink(shrunk.dtype)
    return jnp.where(jnp.isfinite(plain.sum()), jnp.sqrt(plain.sum()), large)


def _shrink(dtype: np.dtype) -> float:
    return 2.0 ** (-5 * jnp.finfo(dtype).maxexp // 8)
