"""Metrics that need every row at once, and so are computed on the host."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from meshfit import trees
from meshfit.errors import UsageError
from meshfit.metrics.counting import binned_auroc, roc_area
from meshfit.metrics.mean import Metric, per_row, spread
from meshfit.trees import PyTree
from meshfit.units import format_bytes

# What one metric may collect in an evaluation, and from one training log line to the next. A
# checkpoint has to hold the second.
EVALUATION_BYTES, LOG_BYTES = 2**30, 2**25
# Between log lines, a ranking metric merges neighbouring scores once it has more than this many.
_MOST_SCORES = 2**17
# Merged scores hold at most this share of the positives above them, and of the negatives.
_RESOLUTION = 1e-3

Arrays = Sequence[np.ndarray]


class _NoNegatives(UsageError):
    """A ranking metric's labels seem to be -1 and 1, so that one class would be ignored."""


@dataclasses.dataclass(frozen=True)
class Collector:
    """How the host finishes a `Collect` metric. It holds no tracers, so it outlives the trace."""

    finish: Callable[[Arrays], Any]
    row_bytes: int
    # Makes the arrays smaller, with little change to the result. Such a metric ignores their shape.
    condense: Callable[[Arrays], Arrays] | None = None


class Collect:
    """A metric that is `finish(values)`, with the values of all of a split's examples.

    Args:
        values: An array with one leading row per example, or a tree of them.
        finish: Gets the same tree on the host, as NumPy arrays in the source's order. It must not
            use values from inside `loss`.
    """

    _condense: Callable[[Arrays], Arrays] | None = None

    def __init__(self, values: PyTree, finish: Callable[[Any], Any]) -> None:
        if not callable(finish):
            raise UsageError(f"Collect: finish={finish!r:.60} must be a function of the values.")
        self._values, self._finish = values, finish

    def _rows(self, rows: int) -> PyTree:
        return jax.tree.map(lambda x: per_row(x, rows), self._values)

    def collect(self, rows: int) -> tuple[list[jax.Array], Collector]:
        """The arrays to send to the host, and what to do with them there."""
        arrays, structure = jax.tree.flatten(self._rows(rows))
        if not arrays:
            raise UsageError("collects no array. Give it one with a row for each example.")
        # NumPy and scikit-learn do not know JAX's narrow floats.
        arrays = [x.astype(trees.wide(x.dtype)) if x.dtype.kind in "fV" else x for x in arrays]
        finish = self._finish
        return jax.lax.stop_gradient(arrays), Collector(
            lambda found: finish(jax.tree.unflatten(structure, found)),
            trees.total_bytes(arrays) // rows,
            self._condense,
        )


class Collection:
    """The rows that one metric has collected so far."""

    def __init__(self, name: str, collector: Collector, is_for_log: bool) -> None:
        self._name, self._collector, self._is_for_log = name, collector, is_for_log
        self._parts: list[Arrays] = []
        self._bytes = 0

    def add(self, arrays: Arrays) -> None:
        condense = self._collector.condense
        self._parts.append([x.ravel() for x in arrays] if condense else arrays)
        self._bytes += trees.total_bytes(arrays)
        if not (condense and self._is_for_log):
            require_room(self._name, self._bytes, self._is_for_log)
        elif self._bytes > _MOST_SCORES * sum(x.itemsize for x in arrays):
            self._parts = [condense(self.arrays())]
            self._bytes = trees.total_bytes(self._parts)

    def arrays(self) -> list[np.ndarray]:
        return [trees.join_rows(*parts) for parts in zip(*self._parts, strict=True)]

    def finish(self) -> Any:
        try:
            return self._collector.finish(self.arrays())
        except _NoNegatives:
            if self._is_for_log:  # A few steps may lack a class by chance.
                return np.nan
            raise


def require_room(name: str, size: int, is_for_log: bool) -> None:
    """Refuses a metric that would collect `size` bytes, if that is too many."""
    most, where, fix = EVALUATION_BYTES, "an evaluation", "Evaluate a part of the split"
    if is_for_log:
        most, where = LOG_BYTES, "the steps of one log line"
        fix = "Lower log_every, return it only if not ctx.training"
    if size > most:
        raise UsageError(
            f"The metric {name!r} would collect {format_bytes(size)} in {where}, and the limit is "
            f"{format_bytes(most)}. {fix}, or collect less: auroc(..., bins=1024) and metrics.Sum "
            "take constant memory."
        )


def _by_score(arrays: Arrays) -> Arrays:
    """The distinct scores from the highest down, and the weight of each one's two classes."""
    counts = (arrays[1] != 0) | (arrays[2] > 0)
    scores, positives, negatives = (x[counts] for x in arrays)
    if np.isnan(positives).any():
        raise UsageError(
            "auroc and average_precision need labels that are 0 or 1, or negative to be ignored. "
            "For one of several classes, give labels == that class."
        )
    if (arrays[2] < 0).any() and positives.any() and not negatives.any():
        raise _NoNegatives(
            "auroc and average_precision got the labels -1 and 1, and no 0. A negative label marks "
            "a position to ignore. If -1 is the other class, give labels > 0."
        )
    distinct, group = np.unique(scores, return_inverse=True)
    totals = (np.bincount(group, weights, len(distinct)) for weights in (positives, negatives))
    return [x[::-1] for x in (distinct, *totals)]


def _merge_neighbours(arrays: Arrays) -> Arrays:
    scores, *classes = _by_score(arrays)
    is_first = np.isnan(np.roll(scores, 1)) | (np.arange(len(scores)) == 0)
    for weights in classes:
        level = np.floor(np.log(np.maximum(weights.cumsum(), 1e-300)) / _RESOLUTION)
        is_first[1:] |= level[1:] != level[:-1]
    starts = np.flatnonzero(is_first)
    middles = (starts + np.append(starts[1:], len(scores)) - 1) // 2
    return [scores[middles], *(np.add.reduceat(weights, starts) for weights in classes)]


class _Ranking(Collect):
    """A metric of how scores order two classes. `measure` gets the classes' weights by score."""

    _condense = staticmethod(_merge_neighbours)

    def __init__(self, given: tuple[ArrayLike | None, ...], measure: Callable[..., float]) -> None:
        def finish(arrays: Arrays) -> float:
            scores, *classes = _by_score(arrays)
            return np.nan if np.isnan(scores).any() else measure(*classes)

        super().__init__(given, finish)

    def _rows(self, rows: int) -> PyTree:
        scores, labels = (per_row(x, rows) for x in self._values[:2])
        if scores.shape != labels.shape:
            raise UsageError(
                f"has scores {scores.shape} for labels {labels.shape}. Give the score of class 1 "
                "for each label."
            )
        weights = spread(self._values[2], labels.shape)
        # For the host to judge, NaN marks a label that is no class, and a negative weight -1.
        is_other = (labels > 0) & (labels != 1) & (weights != 0)
        positives = jnp.where(is_other, jnp.nan, jnp.where(labels == 1, weights, 0))
        is_minus_one = (labels < 0) & (labels.astype(jnp.int32) == -1)
        negatives = jnp.where(labels == 0, weights, jnp.where(is_minus_one, -weights, 0))
        return scores, positives, negatives


def auroc(
    probabilities: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    bins: int | None = None,
) -> Collect | Metric:
    """The area under the ROC curve, as scikit-learn's `roc_auc_score`.

    Args:
        probabilities: The score of class 1 for each label. Without `bins`, any range will do.
        labels: 0 or 1. A negative one marks a position to ignore.
        weights: They match the leading axes of the labels.
        bins: Counts the probabilities into this many equal bins from 0 to 1, in constant memory.
            Two in the same bin are a tie.
    """
    if bins is not None:
        return binned_auroc(probabilities, labels, weights, bins)
    return _Ranking((probabilities, labels, weights), roc_area)


def average_precision(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
) -> Collect:
    """The mean precision at each positive's score, as scikit-learn's `average_precision_score`.

    The arguments are those of `auroc`.
    """

    def average(positives: np.ndarray, negatives: np.ndarray) -> float:
        precisions = positives.cumsum() / (positives + negatives).cumsum()
        return (positives * precisions).sum() / (positives.sum() or 1)

    return _Ranking((scores, labels, weights), average)
