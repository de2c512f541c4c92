"""What every layer does with the arrays that it is given."""

from typing import Any

import jax
import jax.numpy as jnp


def promotable(value: Any) -> jax.Array:
    """`value` as an array. JAX promotes float8 to nothing, so that becomes bfloat16, exactly."""
    array = jnp.asarray(value)
    is_tiny = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 2
    return array.astype(jnp.bfloat16) if is_tiny else array
