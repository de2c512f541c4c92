"""Runs a `Stack` as a pipeline: a `vmap` over the stages, whose results shift along at each tick.

stage       a run of layers, and the devices that hold them
microbatch  of `count`, number i has the rows i, i + count, ...
tick        one turn of the loop, in which stage s works on microbatch `tick - s`

Nothing here indexes by stage. The compiler would gather for that, or abort on its gradient.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.interception import has_statistics, is_closed_over
from meshfit.model.routing import Routing
from meshfit.model.site import Site
from meshfit.model.stacked import Stacked
from meshfit.step.microbatches import Turns
from meshfit.trees import PyTree

_FIXED = (nnx.Param, nnx.RngKey)


def run(stack: Stacked, layers: Callable, x: PyTree, per_row: PyTree, site: Site) -> PyTree:
    """The result of `stack` for `x`. `layers(graph, state, x, per_row, depth)` runs one stage, and
    gives the new `x` and the state that it wrote."""
    assert site.parts
    stages, count, rows = site.axes.stages.width, site.parts, len(jax.tree.leaves(x)[0])
    # The stack is proven to keep rows apart, so copies of rows may fill its microbatches unseen.
    is_padded = count > 1 and not has_statistics(stack)
    in_a_stage = site.in_a_stage
    padded = rows + -rows % (count * in_a_stage.shards) if is_padded else rows
    earlier = nnx.pop(stack, nnx.Intermediate)
    graph, *states = nnx.split(stack, _FIXED, ...)
    states = jax.tree.map(lambda a: a.reshape(stages, -1, *a.shape[1:]), states)
    fixed, moving = _by_stage(states, site)
    leaves, structure = jax.tree.flatten(per_row)
    beside = {i: a for i, a in enumerate(leaves) if hasattr(a, "shape")}
    fed = jax.tree.map(
        lambda a: _for_each_stage(_in_microbatches(a, count, padded), in_a_stage), (x, beside)
    )

    def stage(fixed: nnx.State, moving: nnx.State, inputs: PyTree, microbatch: Array) -> PyTree:
        with sites.current(in_a_stage), policies.changed(rows=padded // count):
            policy = policies.active.get()
            x, beside = policy.pinned(inputs) if policy else inputs
            own = jax.tree.unflatten(structure, [beside.get(i, a) for i, a in enumerate(leaves)])
            state = nnx.merge_state(fixed, moving)
            x, written = layers(graph, state, x, own, stack.block_count // stages)
        sown, _, changed = nnx.split_state(written, nnx.Intermediate, _FIXED, ...)
        if_busy = functools.partial(jnp.where, (microbatch >= 0) & (microbatch < count))
        return (x, beside), jax.tree.map(if_busy, nnx.merge_state(moving, changed), moving), sown

    def tick(carry: PyTree, index: Array) -> PyTree:
        def shifted(before: Array, new: Array) -> Array:
            entering = new[jnp.minimum(index, count - 1)]
            return jnp.where(_is_stage(0, before), entering, jnp.roll(before, 1, 0))

        outputs, moving = carry
        inputs = _by_stage(jax.tree.map(shifted, outputs, fed), site)
        at_once = jax.vmap(stage, spmd_axis_name=site.axes.stages.name)
        (x, beside), moving, sown = at_once(fixed, moving, inputs, index - jnp.arange(stages))
        return ((x, beside), moving), (x, sown)

    # An idle stage works on real rows, since zeros could give a block a NaN gradient.
    idle = jax.tree.map(lambda a: a[0], fed)
    start = jax.lax.stop_gradient(_by_stage(idle, site)), moving
    with Turns(count, padded // count, 0, stages, rows).scope():
        (_, moving), (results, sown) = jax.lax.scan(tick, start, jnp.arange(count + stages - 1))
    if not is_closed_over(stack):
        nnx.update(stack, jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), moving))
    nnx.update(stack, _as_sown_by_a_scan(earlier, sown, count, padded, rows))

    def from_last_stage(ticks: Array) -> Array:
        done = ticks[stages - 1 :].swapaxes(0, 1)
        last = jnp.where(_is_stage(stages - 1, done), done, 0).sum(0).astype(done.dtype)
        return jax.lax.collapse(last.swapaxes(0, 1), 0, 2)[:rows]

    return jax.tree.map(from_last_stage, results)


def _by_stage(tree: PyTree, site: Site) -> PyTree:
    """Asks for each array's first axis to be split over the stages."""
    name, free = site.axes.stages.name, PartitionSpec.UNCONSTRAINED
    return jax.tree.map(lambda a: site.constrain(a, name, *[free] * (a.ndim - 1)), tree)


def _is_stage(stage: int, array: Array, axis: int = 0) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, array.shape, axis) == stage


def _in_microbatches(array: Array, count: int, rows: int) -> Array:
    """`array` as (microbatch, row, ...), after padding it to `rows` with copies of its last row."""
    array = jnp.asarray(array)
    if extra := rows - len(array):
        array = jnp.concatenate([array, jnp.repeat(array[-1:], extra, 0)])
    return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)


def _for_each_stage(microbatches: Array, site: Site) -> Array:
    """A copy for each stage, on a second axis, so that no tick has to send one, or its gradient."""
    (name, width), free = site.axes.stages, [PartitionSpec.UNCONSTRAINED] * (microbatches.ndim - 2)
    rows = site.constrain(microbatches, None, site.batch_axes, *free)
    return site.constrain(jnp.repeat(rows[:, None], width, 1), None, name, site.batch_axes, *free)


def _as_sown_by_a_scan(old: PyTree, sown: PyTree, count: int, padded: int, rows: int) -> nnx.State:
    """Adds what the blocks have `sown` at each tick to the `old` values, without the padding."""

    def by_layer(is_routing: bool, ticks: Array) -> Array:
        """From the axes (tick, stage, layer, ...) to (layer, ...)."""
        busy = ticks[:count]
        for stage in range(1, ticks.shape[1]):
            busy = jnp.where(_is_stage(stage, busy, 1), ticks[stage : stage + count], busy)
        if count == 1:
            return jax.lax.collapse(busy[0], 0, 2)
        axis = ticks.ndim - 3 if is_routing else 3
        busy = busy.reshape(*busy.shape[:axis], padded // count, -1, *busy.shape[axis + 1 :])
        joined = jax.lax.collapse(jnp.moveaxis(busy, 0, axis), axis - 1, axis + 2)
        end = joined.shape[axis - 1] // padded * rows
        return jax.lax.collapse(jax.lax.slice_in_dim(joined, 0, end, axis=axis - 1), 0, 2)

    values = dict(nnx.to_flat_state(old))
    for path, ticks in nnx.to_flat_state(sown):
        new = jax.tree.map(functools.partial(by_layer, isinstance(ticks, Routing)), ticks)
        if path in values and isinstance(new.get_value(), tuple):
            new = new.replace(values[path].get_value() + new.get_value())
        values[path] = new
    return nnx.from_flat_state(values)
