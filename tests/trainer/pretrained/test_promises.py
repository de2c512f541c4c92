"""How JAX traces the placeholders of published weights, which it does not document."""

import jax
import jax.numpy as jnp

from meshfit.pretrained import promises


def test_a_placeholder_is_followed_through_a_cast_and_a_copy():
    def make():
        like = jax.ShapeDtypeStruct((2,), jnp.float32)
        first, second = (promises.placeholder(name, like) for name in ("first", "second"))
        return {"z": first, "a": jnp.copy(second.astype(jnp.bfloat16)), "m": jnp.ones(2)}

    with promises.taken() as made:
        traced = jax.jit(make).trace()
    indices = list(map(promises.placeholder_index, traced.jaxpr.eqns))
    assert [index for index in indices if index is not None] == [0, 1]
    assert sum(map(promises.is_cast_or_copy, traced.jaxpr.eqns)) == 2
    assert promises.by_path(made, traced) == {"z": "first", "a": "second"}
