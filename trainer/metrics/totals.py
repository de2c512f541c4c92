"""The totals of all metrics, packed so that one collective and one transfer serve them all."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshfit.errors import UsageError
from meshfit.metrics.mean import Mean, Metric, Rows

# Keys that meshfit itself writes beside the user's metrics.
RESERVED = frozenset({"step", "split", "examples", "grad_norm", "examples_per_second", "data_wait"})


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    finish: Callable[[np.ndarray], Any] = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    values: jax.Array
    entries: tuple[Entry, ...] = dataclasses.field(metadata={"static": True})

    @property
    def terms(self) -> jax.Array:
        """The (weighted sum, total weight) pair of each term of the loss, which comes first."""
        shape = self.entries[0].shape
        return self.values[: math.prod(shape)].reshape(shape)


class Tally(NamedTuple):
    """What one call of `loss` came to."""

    totals: Totals
    # The loss's terms again, apart, so that using one does not mean computing the rest.
    sums: jax.Array
    weights: jax.Array
    scalars: tuple[Any, ...]  # What the loss adds to its rows, or scales them by.


def total_up(result: Any, rows: Rows, rename: Callable[[str], str] = str) -> Tally:
    """The totals of whatever a loss returned."""
    metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in metrics:
        raise UsageError(f"loss() returned the keys {list(metrics)}. One must be 'loss'.")
    entries, parts = [], []
    for name in sorted(metrics, key=lambda name: name != "loss"):
        try:
            metric = _as_metric(name, metrics[name])
            if name == "loss" and isinstance(metric, Mean):
                terms, scalars = metric.sums_and_weights(rows), metric.scalars
                totals = jnp.stack(terms, axis=1)
            else:
                totals = metric.totals(rows)
        except UsageError as error:
            raise UsageError(f"{name!r} from loss() {error}") from None
        entries.append(Entry(rename(name), totals.shape, metric.finish))
        parts.append(totals.ravel())
    return Tally(Totals(jnp.concatenate(parts), tuple(entries)), *terms, scalars)


def _as_metric(name: str, value: Any) -> Metric:
    if not isinstance(name, str) or name in RESERVED:
        raise UsageError("has a name that the logs cannot use. Call it something else.")
    if not isinstance(value, Metric | jax.Array | np.ndarray | np.generic | int | float):
        raise UsageError(
            f"is a {type(value).__name__}. Return one value per example, a meshfit.Mean, or a "
            "flat dict of those with the key 'loss'."
        )
    metric = value if isinstance(value, Metric) else Mean(value)
    if name == "loss" and (not isinstance(metric, Mean) or metric.is_scalar):
        raise UsageError(
            "is a scalar. Return one value per example (drop the .mean()), or "
            "meshfit.Mean(values, weights): meshfit averages over the whole batch itself."
        )
    return metric


def finish(entries: tuple[Entry, ...], values: np.ndarray) -> dict[str, Any]:
    """Python numbers (or nested lists of them) from totals that were added up on the host."""
    results, start = {}, 0
    for entry in entries:
        totals = values[start : (start := start + math.prod(entry.shape))].reshape(entry.shape)
        with np.errstate(all="ignore"):
            results[entry.name] = np.asarray(entry.finish(totals)).tolist()
    return results
