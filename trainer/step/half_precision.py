"""What training in 16 bits needs: exact sums into such weights, and a dynamic loss scale."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

FIRST_LOSS_SCALE = 2.0**15
_LARGEST_LOSS_SCALE = 2.0**24
_STEPS_BETWEEN_DOUBLINGS = 2000
# A remainder counts in these parts of the gap between two neighbouring 16-bit numbers.
REMAINDER_DTYPE, _PARTS = jnp.int16, 2.0**16
# The parts of a smaller number's gap would be too small for float32.
_SMALLEST = 2.0**-100


def is_half(dtype: DTypeLike) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def widened(weights: jax.Array, remainders: jax.Array) -> jax.Array:
    """The float32 values that 16-bit weights were rounded from."""
    wide = weights.astype(jnp.float32)
    return wide + remainders * (_gap(wide, weights.dtype) / _PARTS)


def narrowed(exact: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Float32 values as the nearest 16-bit weights, and the remainders that those leave."""
    # By arithmetic, since XLA may skip a cast to 16 bits and back.
    nearest = jnp.round(exact / (gap := _gap(exact, dtype))) * gap
    parts = jnp.round((exact - nearest) / _gap(nearest, dtype) * _PARTS)
    return nearest.astype(dtype), jnp.minimum(parts, _PARTS / 2 - 1).astype(REMAINDER_DTYPE)


def _gap(wide: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The distance between the numbers of `dtype` that have the exponent of `wide`."""
    info, exponent = jnp.finfo(dtype), wide.view(jnp.uint32) & 0x7F800000
    smallest = max(float(info.smallest_normal), _SMALLEST)
    return jnp.maximum(exponent.view(jnp.float32), smallest) * float(info.eps)


def can_be_lowered(loss_scale: jax.Array) -> jax.Array:
    """A gradient that is not finite even with no scale is a fault, and no overflow."""
    return loss_scale > 1


def next_loss_scale(
    scale: jax.Array, step: jax.Array, is_sound: jax.Array, has_overflowed: jax.Array
) -> jax.Array:
    """Halved after an overflow, and doubled now and then, to stay near the largest that fits."""
    grows = is_sound & ((step + 1) % _STEPS_BETWEEN_DOUBLINGS == 0) & (scale < _LARGEST_LOSS_SCALE)
    return scale * jnp.where(has_overflowed, 0.5, jnp.where(grows, 2.0, 1.0))
