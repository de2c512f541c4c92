"""Estimates the activations of a step from its trace, without compiling."""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen, nnx
from ml_collections import ConfigDict

from meshfit.model.policy import Policy
from meshfit.model.view import View
from meshfit.planning import liveness
from meshfit.planning.liveness import Kind
from meshfit.step import jaxprs
from meshfit.step.objective import Objective
from meshfit.step.phases import Part
from meshfit.step.recipe import Recipe
from meshfit.step.survey import PRIME, TRIAL_ROWS, trial_inputs

# For gaps between buffers, and work that the compiler reorders. Fitted to the examples on an H100.
_SLACK = 1.15


class Shares(NamedTuple):
    """How a layout divides what is not split by rows."""

    tensor: int = 1
    weights_are_sharded: bool = False
    gradients: float = 1.0  # The part of them that one device keeps.
    sequence: int = 1
    stages: int = 1


class Activations:
    def __init__(self, recipe: Recipe, config: ConfigDict, example: Any, device: Any) -> None:
        self._calls: collections.Counter[tuple[str, int]] = collections.Counter()
        self.shapes: set[tuple[int, ...]] = set()  # Of the modules' results.
        objective = Objective(
            recipe.methods,
            recipe.blueprint,
            config,
            View(device),
            watcher=self._watch,
            list_calls=True,
        )

        def backward(part: Part, arrays: Any) -> Any:
            def loss(trained: Any) -> jax.Array:
                own = dataclasses.replace(objective, phase=part.name)
                return own.loss(arrays | trained, trial_inputs(example, TRIAL_ROWS))[0].sums.sum()

            return jax.grad(loss)({name: arrays[name] for name in part.trained})

        step = jax.make_jaxpr(lambda arrays: [backward(part, arrays) for part in recipe.parts])
        jaxpr = step(recipe.shapes.model_arrays()).jaxpr
        buffers = liveness.buffers(jaxprs.without_dead_code(jaxpr))
        self._kinds = np.array([buffer.kind for buffer in buffers])
        self._in_stack = np.array([buffer.in_stack for buffer in buffers])
        self._born, self._last_read = np.array([(b.born, b.last_read) for b in buffers]).T
        self._bytes, self._powers = np.array([_bytes_and_power(b.aval) for b in buffers]).T

    def _watch(self, policy: Policy, _: object) -> None:
        self._calls |= policy.calls
        self.shapes |= policy.shapes

    def block_class(self) -> str | None:
        """The class most worth rematerialising: the outermost of the user's own that repeats.

        Failing that, a layer of Flax's, whose weights FSDP then need not keep gathered.
        """
        calls = [(name, depth, count) for (name, depth), count in self._calls.items()]
        inner = [c for c in calls if not (hasattr(nnx, c[0]) or hasattr(linen, c[0]))]
        repeated = (
            [c for c in inner if c[2] > 1]
            or [c for c in inner if c[1] > 0]
            or [c for c in calls if c[0] in ("Linear", "Dense", "Conv") and c[2] > 2]
        )
        return min(repeated, key=lambda c: (c[1], -c[2]))[0] if repeated else None

    def peak_bytes(self, rows: int, shares: Shares, parts: int = 1, offload: bool = False) -> int:
        """The most that the forward and backward passes hold at once, gradients included.

        A pipeline takes the `rows` in `parts`. With `offload`, blocks' inputs are on the host.
        """
        kinds, has_rows = self._kinds, self._powers > 0
        is_split = np.where(has_rows, kinds != Kind.BETWEEN_BLOCKS, kinds != Kind.RESULT)
        sizes = self._bytes * float(rows) ** self._powers / np.where(is_split, shares.tensor, 1)
        sizes[(kinds == Kind.RESULT) & ~has_rows] *= shares.gradients
        sizes[has_rows] /= shares.sequence
        is_stacked = has_rows & self._in_stack & (kinds == Kind.RESULT)
        # A stage keeps its own layers' results for every tick, and works on one part at a time.
        sizes[is_stacked] *= (parts + shares.stages - 1) / (parts * shares.stages)
        sizes[has_rows & self._in_stack & ~is_stacked] /= parts
        if offload:
            sizes[has_rows & np.isin(kinds, (Kind.RESULT, Kind.BETWEEN_BLOCKS))] = 0
        if not shares.weights_are_sharded:
            sizes[kinds == Kind.GATHERED] = 0
        changes = np.zeros(self._last_read.max() + 3)
        np.add.at(changes, self._born, sizes)
        np.add.at(changes, np.maximum(self._last_read, self._born) + 1, -sizes)
        return int(changes.cumsum().max() * _SLACK)


def _bytes_and_power(aval: Any) -> tuple[float, int]:
    """An array takes `bytes * rows ** power`."""
    count, power = getattr(aval, "size", 0), 0
    while count and count % PRIME ** (power + 1) == 0:
        power += 1
    return count and count * aval.dtype.itemsize / TRIAL_ROWS**power, power
