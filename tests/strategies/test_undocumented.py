"""What `Pmap` assumes of `jax.pmap` that JAX does not document."""

import jax
import numpy as np

from meshfit.strategies.pmap import relabelled


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def test_pmap_deals_in_the_buffers_of_arrays_on_a_mesh():
    devices = jax.devices()[:2]
    mesh = jax.sharding.Mesh(devices, "data")
    rows, whole = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    batch = jax.device_put(np.arange(6, dtype=np.float32).reshape(2, 3), rows)
    local = relabelled(batch, batch.shape, jax.NamedSharding(mesh.local_mesh, jax.P("data")))
    total = jax.pmap(lambda x: jax.lax.psum(x, "data"), "data", out_axes=None, devices=devices)(
        local
    )
    result = relabelled(total, total.shape, whole)
    assert addresses(local) == addresses(batch) and addresses(result) == addresses(total)
    assert [shard.data.tolist() for shard in result.addressable_shards] == [[3, 5, 7]] * 2
