"""`log_norms`: the weight, gradient and update norms of each trained array, layer by layer.

The step measures gradients and updates. Weights move slowly, so they are measured once a line.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from meshfit import trees
from meshfit.model.spec import Arrays, ModelSpec, Slot
from meshfit.model.state import State
from meshfit.step.phases import PhaseSpec, prefixed

_NAME = re.compile(r"(weight|([\w-]+_)?(grad|update))_norm/")


def is_norm(name: str) -> bool:
    """Whether a key of a training line is that of an array's norm."""
    return bool(_NAME.match(name))


def by_layer(spec: ModelSpec, arrays: Arrays) -> Arrays:
    """The norms of arrays that mirror the model's, each with an axis for each `Stack` around it."""
    return {name: _norm(array, len(spec.slots[name].stacks)) for name, array in arrays.items()}


def _norm(array: jax.Array, layer_axes: int) -> jax.Array:
    size = jnp.abs(array.astype(trees.wide(array.dtype)))
    return jnp.sqrt((size**2).sum(range(layer_axes, size.ndim))).astype(trees.total_dtype())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measured(State):
    """A state that carries the norms of each phase's updates out through the guard."""

    norms: dict[str, Arrays] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, state: State, spec: ModelSpec, phases: Sequence[PhaseSpec]) -> "Measured":
        """`state` with norms of zero, which a step that is left out keeps."""

        def zeros(name: str) -> jax.Array:
            return jnp.zeros(_layers(spec.slots[name]), trees.total_dtype())

        return cls(**vars(state), norms={x.name: {n: zeros(n) for n in x.trained} for x in phases})

    def state(self) -> State:
        return State(**{x.name: getattr(self, x.name) for x in dataclasses.fields(State)})


def of_phase(
    spec: ModelSpec, phase: PhaseSpec, grads: Arrays, updates: Arrays
) -> tuple[tuple[str, ...], jax.Array]:
    """The `by_layer` of a phase's gradients and updates as one vector, after their logged names."""
    kinds = (prefixed(phase.name, kind) for kind in ("grad_norm", "update_norm"))
    names = tuple(name for kind in kinds for name in _names(spec, kind, phase.trained))
    each = [norms[name].ravel() for norms in (grads, updates) for name in phase.trained]
    return names, jnp.concatenate(each)


def of_weights(
    spec: ModelSpec, state: State, paths: Sequence[str], replicated: NamedSharding
) -> dict[str, float]:
    """The norms of these parameters, by logged name. Every host calls it, and it waits."""
    arrays, axes = trees.named(state.params), tuple(len(spec.slots[x].stacks) for x in paths)
    norms = jax.device_get(_in_one_vector([arrays[x] for x in paths], axes, replicated))
    return dict(zip(_names(spec, "weight_norm", paths), norms.tolist(), strict=True))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _in_one_vector(
    arrays: list[jax.Array], layer_axes: tuple[int, ...], sharding: NamedSharding
) -> jax.Array:
    norms = jnp.concatenate([x.ravel() for x in map(_norm, arrays, layer_axes)])
    return jax.lax.with_sharding_constraint(norms, sharding)


def _layers(slot: Slot) -> tuple[int, ...]:
    return slot.shape[: len(slot.stacks)]


def _names(spec: ModelSpec, kind: str, paths: Iterable[str]) -> Iterator[str]:
    """A name for each layer of each array. A layer's number follows the path of its `Stack`."""
    for slot in (spec.slots[path] for path in paths):
        for layer in np.ndindex(_layers(slot)):
            keys = list(slot.keys)
            for depth, number in reversed(list(zip(slot.stacks, layer, strict=True))):
                keys.insert(depth, number)
            yield trees.path_of(kind, *keys)
