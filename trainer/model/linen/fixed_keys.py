"""Random keys for a Linen module that is called inside the user's own JAX transform.

There the counter of its random stream cannot move. Each call in the source still gets a key of its
own, but every turn of a loop and every row of a `vmap` would get the same. So such keys are marked
in the trace, and `analysis/survey.py` refuses a draw that would repeat.
"""

import jax
from jax.ad_checkpoint import checkpoint_name

from meshfit.trees import PyTree

FIXED, REPEATED = "meshfit: fixed key", "meshfit: repeated key"


def fixed_key(base: jax.Array, call: int, arguments: PyTree) -> jax.Array:
    """The marked key for call number `call`. Its `arguments` show whether it is under a vmap."""
    # Twice, since folding once gives the keys of the counter itself.
    key = jax.random.fold_in(jax.random.fold_in(base, 2**31 - 1), call) if call else base
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
    data = _mark_if_mapped(jax.random.key_data(key), jax.lax.stop_gradient(arrays))
    return jax.random.wrap_key_data(
        checkpoint_name(data, f"{FIXED} {call}"), impl=jax.random.key_impl(key)
    )


@jax.custom_batching.custom_vmap
def _mark_if_mapped(data: jax.Array, arrays: PyTree) -> jax.Array:
    return data


@_mark_if_mapped.def_vmap
def _mapped(size: int, mapped: PyTree, data: jax.Array, arrays: PyTree) -> tuple[jax.Array, bool]:
    is_key_mapped, _ = mapped
    return (data if is_key_mapped else checkpoint_name(data, REPEATED)), is_key_mapped
