"""The totals of all metrics, packed so that one collective and one transfer serve them all."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshfit.errors import UsageError
from meshfit.metrics import collecting
from meshfit.metrics.collecting import Collect, Collection, Collector
from meshfit.metrics.mean import Mean, Metric

# Keys that meshfit itself writes beside the user's metrics.
RESERVED = frozenset({"step", "split", "examples", "grad_norm", "examples_per_second", "data_wait"})


@dataclasses.dataclass(frozen=True)
class Entry:
    """One metric: the shape of its totals, and how the host gets its value."""

    name: str
    shape: tuple[int, ...]
    # A `Collector` for a metric that collects rows, and has no totals.
    finish: Callable[[np.ndarray], Any] | Collector = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    """One flat array with the totals of all `entries`, one after another."""

    values: jax.Array
    entries: tuple[Entry, ...] = dataclasses.field(metadata={"static": True})

    @property
    def terms(self) -> jax.Array:
        """The (weighted sum, total weight) pair of each term of the loss, which comes first."""
        shape = self.entries[0].shape
        return self.values[: math.prod(shape)].reshape(shape)

    def by_name(self) -> dict[str, jax.Array]:
        ends = np.cumsum([math.prod(entry.shape) for entry in self.entries])
        parts = jnp.split(self.values, ends[:-1])
        return {entry.name: part for entry, part in zip(self.entries, parts, strict=True)}


# By metric, the arrays that it collects. Each has one leading row per example.
Collected = dict[str, list[jax.Array]]


class Tally(NamedTuple):
    """The result of one call of `loss`: its metrics' totals and collected rows."""

    totals: Totals
    collected: Collected
    # The loss's terms again, apart, so that using one does not mean computing the rest.
    sums: jax.Array
    weights: jax.Array


def total_up(metrics: Mapping[str, object], rows: int, rename: Callable[[str], str] = str) -> Tally:
    """The totals of the metrics that a loss returned for `rows` rows."""
    if "loss" not in metrics:
        raise UsageError(f"loss() returned the keys {list(metrics)}. One must be 'loss'.")
    entries, parts, collected = [], [], {}
    for name in sorted(metrics, key=lambda name: name != "loss"):
        try:
            metric = _as_metric(name, metrics[name])
            if isinstance(metric, Collect):
                collected[rename(name)], collector = metric.collect(rows)
                entries.append(Entry(rename(name), (0,), collector))
                continue
            if name == "loss" and isinstance(metric, Mean):
                terms = metric.sums_and_weights(rows)
                totals = jnp.stack(terms, axis=1)
            else:
                totals = metric.totals(rows)
        except UsageError as error:
            raise UsageError(f"{name!r} from loss() {error}") from None
        entries.append(Entry(rename(name), totals.shape, metric.finish))
        parts.append(totals.ravel())
    return Tally(Totals(jnp.concatenate(parts), tuple(entries)), collected, *terms)


def _as_metric(name: str, value: Any) -> Metric | Collect:
    if not isinstance(name, str) or name in RESERVED:
        raise UsageError("has a name that the logs cannot use. Call it something else.")
    if isinstance(value, jax.Array | np.ndarray | np.number | np.bool | int | float):
        return Mean(value)
    if not isinstance(value, Mean if name == "loss" else Metric | Collect):
        raise UsageError(
            f"is a {type(value).__name__.lstrip('_')}. Return a scalar, one value per example, a "
            "meshfit.Mean, or a flat dict of those with the key 'loss'."
        )
    return value


class Accumulator:
    """Adds up the totals and the collected rows of many batches, on the host and in float64."""

    def __init__(self, entries: Sequence[Entry], is_for_log: bool) -> None:
        self._entries = entries
        self.totals = np.zeros(sum(math.prod(entry.shape) for entry in entries))
        self.collections = {
            entry.name: Collection(entry.name, entry.finish, is_for_log)
            for entry in entries
            if isinstance(entry.finish, Collector)
        }

    def add(self, totals: np.ndarray, collected: Mapping[str, Sequence[np.ndarray]]) -> None:
        self.totals += totals
        for name, collection in self.collections.items():
            collection.add(collected[name])

    def values(self) -> dict[str, Any]:
        """Each metric, as a Python number or nested lists of them."""
        results, start = {}, 0
        for entry in self._entries:
            own = self.totals[start : (start := start + math.prod(entry.shape))]
            with np.errstate(all="ignore"):
                if isinstance(entry.finish, Collector):
                    value = self.collections[entry.name].finish()
                else:
                    value = entry.finish(own.reshape(entry.shape))
            results[entry.name] = np.asarray(value).tolist()
        return results


def require_room(entries: Sequence[Entry], rows: int, is_for_log: bool) -> None:
    """Raises if a `Collect` metric would exceed its memory limit on `rows` rows."""
    for entry in entries:
        if isinstance(own := entry.finish, Collector) and not (is_for_log and own.condense):
            collecting.require_room(entry.name, rows * own.row_bytes, is_for_log)
