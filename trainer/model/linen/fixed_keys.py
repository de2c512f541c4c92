"""Keys for a Linen module that is called inside the user's own JAX transform.

There its counter cannot move. Each call in the source still gets a key of its own, but every turn
of a loop and every row of a `vmap` would get the same. Such keys are marked for the survey.
"""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

FIXED, REPEATED = "meshfit: fixed key", "meshfit: repeated key"


def fixed_key(base: jax.Array, call: int, arguments: Any) -> jax.Array:
    # Twice, since folding once gives the keys of the counter itself.
    key = jax.random.fold_in(jax.random.fold_in(base, 2**31 - 1), call) if call else base
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
    data = _mark_if_mapped(jax.random.key_data(key), jax.lax.stop_gradient(arrays))
    return jax.random.wrap_key_data(
        checkpoint_name(data, f"{FIXED} {call}"), impl=jax.random.key_impl(key)
    )


@jax.custom_batching.custom_vmap
def _mark_if_mapped(data: jax.Array, arrays: Any) -> jax.Array:
    return data


@_mark_if_mapped.def_vmap
def _mapped(size: int, is_mapped: Any, data: jax.Array, arrays: Any) -> tuple[jax.Array, bool]:
    return (data if is_mapped[0] else checkpoint_name(data, REPEATED)), is_mapped[0]
