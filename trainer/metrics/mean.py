"""`Metric` and `Mean`: totals that add up over rows, and a function from those to a number.

Devices, microbatches and batches all combine by addition, so how the rows were divided does not
change the result.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from meshfit import trees
from meshfit.errors import UsageError


def per_row(values: ArrayLike, rows: int) -> jax.Array:
    """`values`, checked to have one leading row per example."""
    array = jnp.asarray(values)
    if array.shape[:1] != (rows,):
        raise UsageError(
            f"has shape {array.shape}, but the batch has {rows} rows. Return one leading row per "
            "example, and do not flatten the batch."
        )
    return array


def spread(weights: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """A weight for each value of `shape`, from weights that match its leading axes."""
    given = jnp.asarray(1.0 if weights is None else weights)
    fits = all(a in (1, b) for a, b in zip(given.shape, shape, strict=False))
    if not fits or given.ndim > len(shape) or given.shape[:1] not in ((), shape[:1]):
        raise UsageError(
            f"has weights of shape {given.shape} for values of shape {shape}. The weights "
            "must match the values' leading axes."
        )
    given = jnp.expand_dims(given.astype(trees.total_dtype()), range(given.ndim, len(shape)))
    return jax.lax.stop_gradient(jnp.broadcast_to(given, shape))


def weigh(values: jax.Array, weights: jax.Array) -> jax.Array:
    """`values * weights`, and 0 where the weight is 0 even if the value there is NaN."""
    return jnp.where(weights != 0, _real(values), 0) * weights


def _real(values: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(values):
        raise UsageError("is complex. Return a real number, such as jnp.abs(error) ** 2.")
    return values.astype(trees.total_dtype())


class Metric(abc.ABC):
    """A metric that follows from totals which add up over rows."""

    # Turns the totals of all rows into the result. It runs on the host, in float64.
    finish: Callable[[np.ndarray], Any]

    @abc.abstractmethod
    def totals(self, rows: int) -> jax.Array: ...


def add_means(totals: np.ndarray) -> float:
    """The value of a `Mean`, from the (weighted sum, total weight) pair of each term."""
    return float(sum(total / weight for total, weight in totals if weight))


@dataclasses.dataclass(frozen=True)
class _Term:
    """One weighted mean in a sum of them."""

    values: ArrayLike
    weights: ArrayLike | None
    scale: Any = 1.0


class Mean(Metric):
    """`sum(values * weights) / sum(weights)`, over the whole batch wherever its rows are.

    `values` has one leading row per example. `weights` matches its leading axes and carries no
    gradient. Means add and scale, each keeping its own normaliser:

        Mean(token_losses, mask) + 0.5 * Mean(other, other_mask) + penalty
    """

    __array_ufunc__ = None  # So that `numpy_scalar * mean` reaches __rmul__.

    def __init__(self, values: ArrayLike, weights: ArrayLike | None = None) -> None:
        self.terms: tuple[_Term, ...] = (_Term(values, weights),)
        self.finish = add_means

    def totals(self, rows: int) -> jax.Array:
        """A (weighted sum, total weight) pair for each term."""
        return jnp.stack(self.sums_and_weights(rows), axis=1)

    def sums_and_weights(self, rows: int) -> tuple[jax.Array, jax.Array]:
        sums, totals = [], []
        for term in self.terms:
            values = jnp.asarray(term.values)
            # A scalar counts once for each row, so that batches are averaged by their rows.
            if not values.ndim and term.weights is None:
                total = jnp.asarray(rows, trees.total_dtype())
                sums.append(term.scale * (_real(values) * total))
                totals.append(total)
                continue
            values = per_row(values, rows) if values.ndim else jnp.broadcast_to(values, rows)
            weights = spread(term.weights, values.shape)
            sums.append(term.scale * weigh(values, weights).sum())
            totals.append(weights.sum())
        return jnp.stack(sums), jnp.stack(totals)

    def _with(self, terms: tuple[_Term, ...]) -> "Mean":
        result = Mean(0.0)
        result.terms = terms
        return result

    def __add__(self, other: "Mean | ArrayLike") -> "Mean":
        return self._with(self.terms + (other if isinstance(other, Mean) else Mean(other)).terms)

    def __mul__(self, factor: Metric | ArrayLike) -> "Mean":
        if isinstance(factor, Metric) or jnp.ndim(factor):
            raise UsageError("A Mean can be scaled by a scalar only. Scale its values instead.")
        return self._with(tuple(dataclasses.replace(t, scale=t.scale * factor) for t in self.terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Mean":
        return self * -1.0

    def __sub__(self, other: "Mean | jax.Array | float") -> "Mean":
        return self + -other

    def __rsub__(self, other: "Mean | ArrayLike") -> "Mean":
        return -self + other

    def __truediv__(self, divisor: Any) -> "Mean":
        return self * (divisor if isinstance(divisor, Metric) else 1 / divisor)
