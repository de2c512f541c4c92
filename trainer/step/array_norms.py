"""`log_norms`: the weight, gradient and update norms of each trained array, layer by layer."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.model.spec import Arrays, ModelSpec, Slot
from meshfit.model.state import State
from meshfit.step.phases import PhaseSpec, prefixed

KINDS = ("weight_norm", "grad_norm", "update_norm")
_NAME = re.compile(rf"([\w-]+_)?({'|'.join(KINDS)})/")


def is_norm(name: str) -> bool:
    """Whether a key of a training line is that of an array's norm."""
    return bool(_NAME.match(name))


def by_layer(slot: Slot, array: jax.Array) -> jax.Array:
    """The norm of an array that is shaped like `slot`, with an axis for each `Stack` around it."""
    size = jnp.abs(array.astype(trees.wide(array.dtype)))
    squares = (size**2).sum(range(len(slot.stacks), size.ndim))
    return jnp.sqrt(squares).astype(trees.total_dtype())


def of_update(spec: ModelSpec, weights: Arrays, updates: Arrays) -> Arrays:
    """For each array, the norm of its new weights and that of its update, stacked."""
    return {
        name: jnp.stack([by_layer(spec.slots[name], x) for x in (array, updates[name])])
        for name, array in weights.items()
    }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measured(State):
    """A state that carries `of_update` for each phase out through the guard.

    Measured outside the guard, an update would keep the old weights alive beside the new.
    """

    norms: dict[str, Arrays] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, state: State, spec: ModelSpec, phases: Sequence[PhaseSpec]) -> "Measured":
        """`state` with norms of zero, which a step that is left out keeps."""

        def zeros(name: str) -> jax.Array:
            return jnp.zeros((2, *_layers(spec.slots[name])), trees.total_dtype())

        return cls(**vars(state), norms={x.name: {n: zeros(n) for n in x.trained} for x in phases})

    def state(self) -> State:
        return State(**{x.name: getattr(self, x.name) for x in dataclasses.fields(State)})


def names(spec: ModelSpec, phase: PhaseSpec) -> tuple[str, ...]:
    """What the numbers of `in_a_row` are logged as."""
    paths = [path for name in phase.trained for path in _paths(spec.slots[name])]
    return tuple(f"{prefixed(phase.name, kind)}/{path}" for kind in KINDS for path in paths)


def in_a_row(phase: PhaseSpec, grads: Arrays, updated: Arrays) -> jax.Array:
    """A phase's norms as one vector, from its gradients' `by_layer` and its `of_update`."""
    each = [(updated[name][0], grads[name], updated[name][1]) for name in phase.trained]
    return jnp.concatenate([x.ravel() for kind in zip(*each, strict=True) for x in kind])


def _layers(slot: Slot) -> tuple[int, ...]:
    return slot.shape[: len(slot.stacks)]


def _paths(slot: Slot) -> Iterator[str]:
    """An array's path for each of its layers, whose number follows the path of its `Stack`."""
    for layer in np.ndindex(_layers(slot)):
        keys = list(slot.keys)
        for depth, number in reversed(list(zip(slot.stacks, layer, strict=True))):
            keys.insert(depth, number)
        yield trees.path_of(*keys)
