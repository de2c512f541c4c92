"""Metrics as sums.

A metric is a vector of totals that add up over rows, and a function that turns the final totals
into a number. Devices, microbatches and batches then all combine by addition, which is exact
wherever the rows were.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that one call of `loss` sees."""

    mask: jax.Array  # False on padding.
    # Where they start in the gathered batch, and its length; None if nothing was gathered.
    gathered: tuple[Any, int] | None = None
    # They are every `count`-th row of it, from the `index`-th: (index, count).
    stride: tuple[Any, int] = (0, 1)

    def own(self, values: Any) -> jax.Array:
        """`values`, checked to have one row for each of these."""
        values, count = jnp.asarray(values), len(self.mask)
        if values.ndim and len(values) == count:
            return values
        if values.ndim and self.gathered and len(values) == self.gathered[1]:
            index, parts = self.stride
            values = values.reshape(len(values) // parts, parts, *values.shape[1:])[:, index]
            return jax.lax.dynamic_slice_in_dim(values, self.gathered[0], count)
        raise UsageError(
            f"has shape {values.shape}, but the batch has {count} rows here. Return one leading "
            "row per example, and do not flatten or average over the batch."
        )

    def weights(self, weights: Any, shape: tuple[int, ...]) -> jax.Array:
        """`weights` and the mask, spread over values of `shape` from the left."""
        result = _from_left(self.mask, shape).astype(trees.total_dtype())
        if weights is not None:
            given = jnp.asarray(weights)
            if given.ndim and self.gathered and len(given) == self.gathered[1]:
                given = self.own(given)
            fits = all(a in (1, b) for a, b in zip(given.shape, shape, strict=False))
            if not fits or given.ndim > len(shape) or given.shape[:1] not in ((), shape[:1]):
                raise UsageError(
                    f"has weights of shape {given.shape} for values of shape {shape}. The weights "
                    "must match the values' leading axes."
                )
            result *= _from_left(given, shape).astype(trees.total_dtype())
        return jax.lax.stop_gradient(result)


def _from_left(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)


def weigh(values: jax.Array, weights: jax.Array) -> jax.Array:
    """The product, and 0 where the weight is 0 even if the value there is NaN."""
    if jnp.iscomplexobj(values):
        raise UsageError("is complex. Return a real number, such as jnp.abs(error) ** 2.")
    return jnp.where(weights != 0, values.astype(trees.total_dtype()), 0) * weights


class Metric(abc.ABC):
    # Turns the totals of all rows into the result. It runs on the host, in float64.
    finish: Callable[[np.ndarray], Any]

    @abc.abstractmethod
    def totals(self, rows: Rows) -> jax.Array: ...


def add_means(totals: np.ndarray) -> float:
    return float(sum(total / weight for total, weight in totals if weight))


@dataclasses.dataclass(frozen=True)
class _Term:
    values: Any
    weights: Any
    scale: Any = 1.0


class Mean(Metric):
    """`sum(values * weights) / sum(weights)`, over the whole batch wherever its rows are.

    `values` has one leading row per example. `weights` matches its leading axes and carries no
    gradient. Means add and scale, each keeping its own normaliser:

        Mean(token_losses, mask) + 0.5 * Mean(other, other_mask) + penalty
    """

    __array_ufunc__ = None  # So that `numpy_scalar * mean` reaches __rmul__.

    def __init__(self, values: Any, weights: Any = None) -> None:
        self.terms: tuple[_Term, ...] = (_Term(values, weights),)
        self.finish = add_means

    def totals(self, rows: Rows) -> jax.Array:
        """A (weighted sum, total weight) pair for each term."""
        return jnp.stack(self.sums_and_weights(rows), axis=1)

    def sums_and_weights(self, rows: Rows) -> tuple[jax.Array, jax.Array]:
        sums, totals = [], []
        for term in self.terms:
            values = jnp.asarray(term.values)
            # A scalar, such as a penalty, counts once for each row that saw it.
            values = rows.own(values) if values.ndim else jnp.broadcast_to(values, rows.mask.shape)
            weights = rows.weights(term.weights, values.shape)
            sums.append(term.scale * weigh(values, weights).sum())
            totals.append(weights.sum())
        return jnp.stack(sums), jnp.stack(totals)

    @property
    def scalars(self) -> tuple[Any, ...]:
        """The scales, and the terms that have no rows."""
        added = (term.values for term in self.terms if not jnp.ndim(term.values))
        return (*added, *(term.scale for term in self.terms))

    @property
    def is_scalar(self) -> bool:
        return all(jnp.ndim(term.values) == 0 for term in self.terms)

    def _with(self, terms: tuple[_Term, ...]) -> "Mean":
        result = Mean(None)
        result.terms = terms
        return result

    def __add__(self, other: Any) -> "Mean":
        return self._with(self.terms + (other if isinstance(other, Mean) else Mean(other)).terms)

    def __mul__(self, factor: Any) -> "Mean":
        if isinstance(factor, Metric) or jnp.ndim(factor):
            raise UsageError("A Mean can be scaled by a scalar only. Scale its values instead.")
        return self._with(tuple(dataclasses.replace(t, scale=t.scale * factor) for t in self.terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Mean":
        return self * -1.0

    def __sub__(self, other: Any) -> "Mean":
        return self + -other

    def __rsub__(self, other: Any) -> "Mean":
        return -self + other

    def __truediv__(self, divisor: Any) -> "Mean":
        return self * (divisor if isinstance(divisor, Metric) else 1 / divisor)
