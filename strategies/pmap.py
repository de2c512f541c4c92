"""Data parallelism through `jax.pmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from meshfit.strategies.contract import Strategy
from meshfit.strategies.registry import register
from meshfit.trees import Batch, PyTree


@register("pmap")
class Pmap(Strategy):
    """Each device runs the step on its own rows and holds the whole state."""

    axis_name = "data"

    def compile(self, function: Callable[..., Any], shardings: PyTree, donate: bool) -> Any:
        @functools.wraps(function)
        def on_one_shard(state: PyTree, inputs: tuple[Batch, PyTree]) -> PyTree:
            batch, extra = inputs
            return function(state, jax.tree.map(lambda x: x[None], batch), extra)

        mapped = jax.pmap(
            on_one_shard,
            self.axis_name,
            # Nested, since pmap misreads a flat tuple that happens to be as long as the leaves.
            in_axes=(None, (0, None)),
            out_axes=None,
            devices=self.devices,
            donate_argnums=(0,) if donate else (),
        )
        return _OnGlobalArrays(mapped, self.replicated, self.batch_sharding)

    def sum(self, tree: PyTree) -> PyTree:
        return jax.lax.psum(tree, self.axis_name)

    def gather(self, rows: jax.Array) -> jax.Array:
        return jax.lax.all_gather(rows, self.axis_name, tiled=True)


class _OnGlobalArrays:
    """A pmapped function that takes and returns global arrays, as a jitted one does."""

    def __init__(self, mapped: Any, replicated: NamedSharding, rows: NamedSharding) -> None:
        self.mapped = mapped
        self.replicated = replicated
        self.local_rows = NamedSharding(rows.mesh.local_mesh, rows.spec)

    def lower(self, state: PyTree, batch: Batch, extra: PyTree) -> jax.stages.Lowered:
        return self.mapped.lower(state, (self._local(batch), extra))

    def trace(self, state: PyTree, batch: Batch, extra: PyTree) -> jax.stages.Traced:
        given = state, (self._local(batch), extra)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), given)
        return jax.jit(self.mapped).trace(*shapes)

    def __call__(self, state: PyTree, batch: Batch, extra: PyTree) -> PyTree:
        result = self.mapped(state, (self._local(batch), extra))
        if self.replicated.is_fully_addressable:
            return result
        return jax.tree.map(lambda x: relabelled(x, x.shape, self.replicated), result)

    def _local(self, batch: Batch) -> Batch:
        is_real = isinstance(jax.tree.leaves(batch)[0], jax.Array)
        if self.replicated.is_fully_addressable or not is_real:
            return batch
        local = self.local_rows.mesh.size
        return jax.tree.map(lambda x: relabelled(x, (local, *x.shape[1:]), self.local_rows), batch)


def relabelled(array: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    """This host's buffers of `array`, with no copy, as an array of another shape and sharding.

    Across hosts, pmap deals in arrays of each host's own devices. JAX does not document that their
    buffers are those of the global array: a whole copy each, or a shard with its leading axis.
    """
    buffers = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, buffers)
