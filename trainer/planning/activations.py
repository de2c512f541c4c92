"""Estimates the activations of a step from its trace, without compiling."""

import collections
from typing import Any

import jax
from flax import linen, nnx
from jax.extend import core
from ml_collections import ConfigDict

from meshfit.model.policy import Policy
from meshfit.objective import Objective
from meshfit.program import Recipe
from meshfit.survey import trial_inputs

# Tracing with a prime in the number of rows shows which arrays grow with it: their sizes have
# that factor. The 8 leaves room for models that cut a batch into parts.
_PRIME = 10007
_TRIAL_ROWS = 8 * _PRIME


class Activations:
    def __init__(self, recipe: Recipe, config: ConfigDict, example: Any) -> None:
        self._calls: collections.Counter[tuple[str, int]] = collections.Counter()
        objective = Objective(
            recipe.methods, recipe.blueprint, config, watcher=self._watch, list_calls=True
        )

        def backward(arrays: Any) -> Any:
            def loss(trained: Any) -> jax.Array:
                tally, _ = objective.loss(arrays | trained, trial_inputs(example, _TRIAL_ROWS))
                return tally.sums.sum()

            return jax.grad(loss)({name: arrays[name] for name in recipe.blueprint.trainable})

        self._jaxpr = jax.make_jaxpr(backward)(recipe.shapes.model_arrays()).jaxpr

    def _watch(self, policy: Policy, _: object) -> None:
        self._calls = policy.calls

    def block_class(self) -> str | None:
        """The class most worth rematerialising: the outermost of the user's own that repeats."""
        inner = [
            (name, depth, count)
            for (name, depth), count in self._calls.items()
            if not (hasattr(nnx, name) or hasattr(linen, name))
        ]
        repeated = [c for c in inner if c[2] > 1] or [c for c in inner if c[1] > 0]
        return min(repeated, key=lambda c: (c[1], -c[2]))[0] if repeated else None

    def peak_bytes(self, rows: int) -> int:
        """The most that is alive at once, were no two operations fused."""
        return int(_peak(self._jaxpr, rows / _TRIAL_ROWS))


def _size(variable: Any, scale: float) -> float:
    count, factors = getattr(variable.aval, "size", 0), 0
    while count and count % _PRIME ** (factors + 1) == 0:
        factors += 1
    return count * scale**factors * variable.aval.dtype.itemsize if factors else 0.0


def _peak(jaxpr: Any, scale: float) -> float:
    last_use = {id(v): i for i, equation in enumerate(jaxpr.eqns) for v in equation.invars}
    last_use |= {id(v): len(jaxpr.eqns) for v in jaxpr.outvars}
    freed_at: dict[int, float] = collections.defaultdict(float)
    alive = peak = 0.0
    for i, equation in enumerate(jaxpr.eqns):
        inner = max((_peak(j, scale) for j in core.jaxprs_in_params(equation.params)), default=0)
        made = 0.0
        for variable in equation.outvars:
            made += (size := _size(variable, scale))
            freed_at[last_use.get(id(variable), i)] += size
        # A scan's body works beside its stacked results; any other body makes the results itself.
        peak = max(
            peak, alive + (made + inner if equation.primitive.name == "scan" else max(made, inner))
        )
        alive += made - freed_at[i]
    return peak
