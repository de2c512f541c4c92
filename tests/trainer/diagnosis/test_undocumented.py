"""What `diagnosis/` assumes of JAX that it does not document."""

import jax
import numpy as np

from meshfit.diagnosis.placement import buffers_of
from meshfit.diagnosis.verification import constant_key


def test_a_shard_shares_its_arrays_buffer_and_a_deleted_array_has_none():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
    array = jax.device_put(np.ones(6, np.float32), rows) + 1
    buffers = buffers_of(array)
    assert list(buffers.values()) == [12, 12]
    assert buffers_of(array.addressable_shards[1].data).items() < buffers.items()
    array.delete()
    assert buffers_of(array) == {}


def test_uniform_draws_scale_the_generators_bits():
    for key in (constant_key(), *jax.random.split(jax.random.fold_in(constant_key(), 7))):
        np.testing.assert_allclose(jax.random.uniform(key, (3,)), 0.1, 1e-5)
