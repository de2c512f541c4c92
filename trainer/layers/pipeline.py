"""Runs a `Stack` as a pipeline: a `vmap` over the stages, whose results shift along at each tick.

stage  a run of layers, and the devices that hold them
part   the rows i, i + parts, ..., as in a microbatch
tick   one turn of the loop, in which stage s works on part `tick - s`

Nothing here indexes by stage. The compiler would gather for that, or abort on its gradient.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.interception import has_statistics
from meshfit.model.routing import Routing
from meshfit.model.stacked import Stacked

_FIXED = (nnx.Param, nnx.RngKey)


def run(stack: Stacked, layers: Callable[..., Any], x: Any, per_row: Any, site: sites.Site) -> Any:
    """`layers(graph, state, x, per_row, count)` gives the new `x`, and the state that it wrote."""
    assert site.parts
    stages, parts, rows = site.axes.stages.width, site.parts, len(jax.tree.leaves(x)[0])
    # The stack is proven to keep rows apart, so copies of rows may fill its parts unseen.
    is_padded = parts > 1 and not has_statistics(stack)
    padded = rows + -rows % (parts * site.shards) if is_padded else rows
    earlier = nnx.pop(stack, nnx.Intermediate)
    graph, *states = nnx.split(stack, _FIXED, ...)
    fixed, moving = _staged(
        jax.tree.map(lambda a: a.reshape(stages, -1, *a.shape[1:]), states), site
    )
    leaves, structure = jax.tree.flatten(per_row)
    beside = {i: a for i, a in enumerate(leaves) if hasattr(a, "shape")}
    fed = jax.tree.map(lambda a: _in_parts(a, parts, padded), (x, beside))

    def stage(fixed: Any, moving: Any, inputs: Any, part: jax.Array) -> Any:
        with (
            sites.current(dataclasses.replace(site, parts=None)),
            policies.changed(rows=padded // parts),
        ):
            policy = policies.active.get()
            x, beside = policy.pinned(inputs) if policy else inputs
            own = jax.tree.unflatten(structure, [beside.get(i, a) for i, a in enumerate(leaves)])
            state = nnx.merge_state(fixed, moving)
            x, written = layers(graph, state, x, own, stack.block_count // stages)
        sown, _, changed = nnx.split_state(written, nnx.Intermediate, _FIXED, ...)
        if_busy = functools.partial(jnp.where, (part >= 0) & (part < parts))
        return (x, beside), jax.tree.map(if_busy, nnx.merge_state(moving, changed), moving), sown

    def tick(carry: Any, index: jax.Array) -> Any:
        def shifted(before: jax.Array, new: jax.Array) -> jax.Array:
            entering = new[jnp.minimum(index, parts - 1)]
            return jnp.where(_is(0, before), entering, jnp.roll(before, 1, 0))

        inputs = _staged(jax.tree.map(shifted, carry[0], fed), site)
        at_once = jax.vmap(stage, spmd_axis_name=site.axes.stages.name)
        outputs, moving, sown = at_once(fixed, carry[1], inputs, index - jnp.arange(stages))
        return (outputs, moving), (outputs[0], sown)

    # An idle stage works on real rows, since zeros could give a block a NaN gradient.
    idle = jax.tree.map(lambda a: jnp.broadcast_to(a[0], (stages, *a.shape[1:])), fed)
    start = jax.lax.stop_gradient(_staged(idle, site)), moving
    (_, moving), (results, sown) = jax.lax.scan(tick, start, jnp.arange(parts + stages - 1))
    nnx.update(stack, jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), moving))
    _keep_sown(stack, earlier, sown, parts, padded, rows)

    def from_last_stage(ticks: jax.Array) -> jax.Array:
        done = ticks[stages - 1 :].swapaxes(0, 1)
        last = jnp.where(_is(stages - 1, done), done, 0).sum(0).astype(done.dtype)
        return jax.lax.collapse(last.swapaxes(0, 1), 0, 2)[:rows]

    return jax.tree.map(from_last_stage, results)


def _staged(tree: Any, site: sites.Site) -> Any:
    def one(array: jax.Array) -> jax.Array:
        assert site.mesh
        spec = PartitionSpec(
            site.axes.stages.name, *[PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
        )
        return jax.lax.with_sharding_constraint(array, NamedSharding(site.mesh, spec))

    return jax.tree.map(one, tree)


def _is(stage: int, array: jax.Array, axis: int = 0) -> jax.Array:
    return jax.lax.broadcasted_iota(np.int32, array.shape, axis) == stage


def _in_parts(array: Any, parts: int, rows: int) -> jax.Array:
    """With the axes (part, row, ...), and with copies of its last row up to `rows` rows."""
    array = jnp.asarray(array)
    if extra := rows - len(array):
        array = jnp.concatenate([array, jnp.repeat(array[-1:], extra, 0)])
    return array.reshape(-1, parts, *array.shape[1:]).swapaxes(0, 1)


def _keep_sown(stack: Stacked, earlier: Any, sown: Any, parts: int, padded: int, rows: int) -> None:
    """Leaves what the blocks sowed as a plain scan would have, for `rows` of the `padded` rows."""

    def by_layer(is_routing: bool, ticks: jax.Array) -> jax.Array:
        """From the axes (tick, stage, layer, ...) to (layer, ...)."""
        busy = ticks[:parts]
        for stage in range(1, ticks.shape[1]):
            busy = jnp.where(_is(stage, busy, 1), ticks[stage : stage + parts], busy)
        if parts == 1:
            return jax.lax.collapse(busy[0], 0, 2)
        axis = ticks.ndim - 3 if is_routing else 3
        busy = busy.reshape(*busy.shape[:axis], padded // parts, -1, *busy.shape[axis + 1 :])
        joined = jax.lax.collapse(jnp.moveaxis(busy, 0, axis), axis - 1, axis + 2)
        end = joined.shape[axis - 1] // padded * rows
        return jax.lax.collapse(jax.lax.slice_in_dim(joined, 0, end, axis=axis - 1), 0, 2)

    values = dict(nnx.to_flat_state(earlier))
    for path, ticks in nnx.to_flat_state(sown):
        new = jax.tree.map(functools.partial(by_layer, isinstance(ticks, Routing)), ticks)
        if path in values and isinstance(new.get_value(), tuple):
            new = new.replace(values[path].get_value() + new.get_value())
        values[path] = new
    nnx.update(stack, nnx.from_flat_state(values))
