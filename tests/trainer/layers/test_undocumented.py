"""What `layers/` assumes of Flax and JAX that they do not document."""

import jax
import jax.numpy as jnp
from flax import nnx

from meshfit.layers.losses import dtype_in_use
from meshfit.layers.stack import assigned
from meshfit.model.site import Site


def test_a_trace_captures_weights_as_constants_and_shows_their_casts():
    cast, mixed = jnp.ones((3, 3)), jnp.zeros((3, 3))
    traced = jax.make_jaxpr(lambda x: x @ cast.astype(x.dtype) @ mixed.astype(x.dtype) + mixed)(
        jnp.ones((3, 3), jnp.bfloat16)
    )
    assert [float(x.max()) for x in traced.consts] == [1, 0]
    assert [dtype_in_use(traced, i) for i in range(2)] == [jnp.bfloat16, jnp.float32]


def test_flax_hands_on_the_very_arrays_of_variables_that_were_not_assigned():
    graph, state = nnx.split(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    layer = nnx.merge(graph, state, copy=True)
    assert not assigned(layer, state)
    layer(jnp.ones((4, 2)))
    assert sorted(assigned(layer, state)) == ["mean", "var"]


def test_the_abstract_mesh_tells_when_code_is_inside_a_shard_map():
    site, seen = Site(mesh=jax.sharding.Mesh(jax.devices()[:2], "rows")), []

    def look(x):
        seen.append((site.is_global, jax.sharding.get_abstract_mesh().are_all_axes_manual))
        return x

    jax.jit(look)(jnp.ones(2))
    jax.shard_map(look, mesh=site.mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))(
        jnp.ones(2)
    )
    assert seen == [(True, False), (False, True)]
