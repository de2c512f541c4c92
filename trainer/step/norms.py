"""The gradient's norm, over the whole range of its numbers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees


def squares(arrays: Sequence[jax.Array], shrunk: bool = False) -> jax.Array:
    """Each array's sum of squares. If `shrunk`, scaled so that no finite element overflows."""
    dtype = jnp.finfo(jnp.result_type(*(trees.wide(x.dtype) for x in arrays))).dtype
    sizes = [jnp.abs(x.astype(trees.wide(x.dtype))).astype(dtype) for x in arrays]
    if shrunk:
        # The maximum keeps XLA from squaring first and scaling afterwards.
        sizes = [jnp.maximum(x * _shrink(dtype), jnp.finfo(dtype).tiny) for x in sizes]
    return jnp.stack([jnp.sum(x**2) for x in sizes])


def from_squares(plain: jax.Array, shrunk: jax.Array) -> jax.Array:
    large = jnp.sqrt(shrunk.sum()) / _shrink(shrunk.dtype)
    return jnp.where(jnp.isfinite(plain.sum()), jnp.sqrt(plain.sum()), large)


def _shrink(dtype: np.dtype) -> float:
    return 2.0 ** (-5 * jnp.finfo(dtype).maxexp // 8)
