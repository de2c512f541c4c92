"""Data parallelism through `jax.pmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from meshfit.strategies.contract import Strategy
from meshfit.strategies.registry import register
from meshfit.trees import PyTree


@register("pmap")
class Pmap(Strategy):
    """Each device runs the step on its own rows and holds the whole state."""

    axis_name = "data"

    def compile(self, function: Callable[..., Any], shardings: Any, donate: bool) -> Any:
        @functools.wraps(function)
        def on_one_shard(state: Any, inputs: tuple[Any, Any]) -> Any:
            return function(state, jax.tree.map(lambda x: x[None], inputs[0]), inputs[1])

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

    def sum(self, tree: Any) -> Any:
        return jax.lax.psum(tree, self.axis_name)

    def gather(self, rows: jax.Array) -> jax.Array:
        return jax.lax.all_gather(rows, self.axis_name, tiled=True)


class _OnGlobalArrays:
    """Across hosts, pmap deals in each host's own devices, and the rest of meshfit in global
    arrays. This relabels the same buffers in both directions."""

    def __init__(self, mapped: Any, replicated: NamedSharding, rows: NamedSharding) -> None:
        self.mapped = mapped
        self.replicated = replicated
        self.local_rows = NamedSharding(rows.mesh.local_mesh, rows.spec)

    def lower(self, state: PyTree, batch: PyTree, extra: PyTree) -> jax.stages.Lowered:
        return self.mapped.lower(state, (self._local(batch), extra))

    def __call__(self, state: PyTree, batch: PyTree, extra: PyTree) -> PyTree:
        result = self.mapped(state, (self._local(batch), extra))
        if self.replicated.is_fully_addressable:
            return result
        return jax.tree.map(lambda x: _relabel(x, x.shape, self.replicated), result)

    def _local(self, batch: PyTree) -> PyTree:
        if self.replicated.is_fully_addressable or not isinstance(
            jax.tree.leaves(batch)[0], jax.Array
        ):
            return batch
        local = self.local_rows.mesh.size
        return jax.tree.map(lambda x: _relabel(x, (local, *x.shape[1:]), self.local_rows), batch)


def _relabel(array: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    buffers = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, buffers)
