"""Runs an Optax optimizer as if stacked layers were written out, and late starters had their own.

A *cohort* is the parameters that one call of the optimizer can serve: they have taken the same
number of updates, and are stacked alike. The state is one tree whatever the cohorts are, so a
resumed run can regroup them.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from meshfit import trees
from meshfit.model.spec import Arrays
from meshfit.trees import PyTree

# Takes and gives arrays by path: first those with a layer axis, then those that layers share.
_PerLayer = Callable[[PyTree, Arrays], tuple[PyTree, Arrays]]


class Clocks(NamedTuple):
    """How many updates each parameter has sat out, in the order of their sorted paths."""

    missed_updates: jax.Array


def is_clocks(path: str) -> bool:
    """Whether this is the path of a `Clocks`' array in a state."""
    return path.endswith("/missed_updates")


def missed_so_far(opt_state: PyTree) -> list[np.ndarray]:
    """The values of each `Clocks` in a state of real arrays."""
    return jax.device_get([x for name, x in trees.named(opt_state).items() if is_clocks(name)])


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Some parameters, by path, whose arrays all begin with the axes `layers`."""

    names: Collection[str]
    layers: tuple[int, ...]

    def init(self, optimizer: optax.GradientTransformation, params: PyTree) -> Arrays:
        """The optimizer's state for these parameters, by path."""
        shared = _shared_state(optimizer)

        def init(own: PyTree, _: Arrays) -> tuple[Arrays, Arrays]:
            return _split(trees.named(optimizer.init(own)), shared)

        own, shared = self._for_each_layer(init)(self._only(params), {})
        return own | shared

    def update(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        grads: PyTree,
        state: Arrays,
        params: PyTree,
        extra: Mapping[str, Any],
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The updates, these parameters' own new state, and the new shared state, all by path."""
        grads, params = self._only(grads), self._only(params)
        one_layer = jax.tree.map(lambda x: layer_of(x, len(self.layers)), grads)
        like = jax.eval_shape(optimizer.init, one_layer)
        own, shared = _split({n: state[n] for n in trees.named(like)}, _shared_state(optimizer))

        def update(given: PyTree, shared: Arrays) -> tuple[PyTree, Arrays]:
            grads, own, params = given
            arrays = own | shared
            before = trees.map_named(lambda name, _: arrays[name], like)
            updates, after = optimizer.update(grads, before, params, **extra)
            own, shared = _split(trees.named(after), shared)
            return (trees.named(updates), own), shared

        (updates, own), shared = self._for_each_layer(update)((grads, own, params), shared)
        return updates, own, shared

    def _only(self, tree: PyTree) -> PyTree:
        leaves = jax.tree.flatten_with_path(tree)[0]
        own = {trees.keys_of(path): x for path, x in leaves if trees.name_of(path) in self.names}
        return traverse_util.unflatten_dict(own)

    def _for_each_layer(self, function: _PerLayer) -> _PerLayer:
        for _ in self.layers:
            function = jax.vmap(function, in_axes=(0, None), out_axes=(0, None))
        return function


def layer_of(array: trees.Shaped, axes: int) -> jax.ShapeDtypeStruct:
    """The shape of one layer of an array whose first `axes` axes are layers or experts."""
    return jax.ShapeDtypeStruct(array.shape[axes:], array.dtype)


def set_back(
    optimizer: optax.GradientTransformation, state: Arrays, missed: jax.Array, count: jax.Array
) -> Arrays:
    """`state` for parameters that have sat out `missed` of its `count` updates."""

    def earlier(now: jax.Array, first: jax.Array) -> jax.Array:
        if _is_counter(now):
            return now - missed
        return jnp.where(missed == count, first, now) if now.dtype == bool else now

    return state | {n: earlier(state[n], x) for n, x in _shared_state(optimizer).items()}


def set_forward(shared: Arrays, missed: jax.Array) -> Arrays:
    """Undoes `set_back` on the shared state that an update has given."""
    return {name: x + missed if _is_counter(x) else x for name, x in shared.items()}


def _is_counter(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.signedinteger)


def _shared_state(optimizer: optax.GradientTransformation) -> Arrays:
    """The first values of the arrays that belong to no parameter, such as counters."""
    return trees.named(optimizer.init({}))


def _split(arrays: Arrays, shared: Collection[str]) -> tuple[Arrays, Arrays]:
    return {n: x for n, x in arrays.items() if n not in shared}, {n: arrays[n] for n in shared}
