"""Metrics that are computed from totals, and so take constant memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from meshfit import trees
from meshfit.configs.values import read_argument, whole
from meshfit.errors import UsageError
from meshfit.metrics.mean import Mean, Metric, add_means, per_row, spread, weigh


class _Totals(Metric):
    """A metric from two functions: `count(rows)` on the devices, `finish(totals)` on the host."""

    def __init__(self, count: Callable[[int], jax.Array], finish: Callable[..., Any]) -> None:
        self.count = count
        self.finish = finish

    def totals(self, rows: int) -> jax.Array:
        return self.count(rows)


class Sum(Metric):
    """`finish(values summed over all examples)`. Axes after the first are kept.

    `finish` gets a NumPy array on the host, so it must not use values from inside `loss`.
    """

    def __init__(self, values: ArrayLike, finish: Callable[[np.ndarray], Any] = np.asarray) -> None:
        self.values = values
        self.finish = finish

    def totals(self, rows: int) -> jax.Array:
        values = per_row(self.values, rows)
        return weigh(values, spread(None, values.shape)).sum(0)


def perplexity(losses: ArrayLike | Mean, weights: ArrayLike | None = None) -> Metric:
    """The exponential of the mean of `losses`, which are cross-entropies in nats."""
    mean = losses if isinstance(losses, Mean) else Mean(losses, weights)
    return _Totals(mean.totals, lambda totals: np.exp(add_means(totals)))


def confusion_matrix(
    predictions: ArrayLike, labels: ArrayLike, classes: int, weights: ArrayLike | None = None
) -> Metric:
    """Counts, with a row for each true class and a column for each predicted one."""

    def count(rows: int) -> jax.Array:
        true, guessed, each = _pairs(predictions, labels, classes, weights, rows)
        return jnp.zeros((classes, classes), trees.total_dtype()).at[true, guessed].add(each)

    def finish(counts: np.ndarray) -> np.ndarray:
        return counts if (counts % 1).any() else counts.astype(np.int64)

    return _Totals(count, finish)


def f1(
    predictions: ArrayLike,
    labels: ArrayLike,
    classes: int | None = None,
    weights: ArrayLike | None = None,
    *,
    average: str = "macro",
) -> Metric:
    """The F1 score: of class 1 for `average="binary"`, or for "macro" the mean over the classes
    that occur as a label or a prediction. Only "binary" may leave out `classes`."""
    if average not in ("macro", "binary"):
        raise UsageError(f"f1: average={average!r} must be 'macro' or 'binary'.")
    if classes is None and average == "binary":
        classes = 2

    def finish(counts: np.ndarray) -> float:
        right, seen = counts
        scores = 2 * right / np.where(seen, seen, 1)
        return scores[1] if average == "binary" else scores.sum() / max(np.count_nonzero(seen), 1)

    def count(rows: int) -> jax.Array:
        true, guessed, each = _pairs(predictions, labels, classes, weights, rows)
        zeros = jnp.zeros(classes, trees.total_dtype())
        right = zeros.at[true].add(each * (true == guessed))
        return jnp.stack([right, zeros.at[true].add(each).at[guessed].add(each)])

    return _Totals(count, finish)


def binned_auroc(
    probabilities: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, bins: int
) -> Metric:
    """The area under the ROC curve, from counts in `bins` equal bins from 0 to 1."""
    size = read_argument("auroc: bins", bins, whole(2))

    def count(rows: int) -> jax.Array:
        scores = per_row(probabilities, rows).astype(trees.total_dtype())
        truth = per_row(labels, rows)
        if scores.shape != truth.shape:
            raise UsageError(
                f"has probabilities {scores.shape} for labels {truth.shape}. Give the probability "
                "of class 1 for each label."
            )
        each = jnp.where(truth >= 0, spread(weights, truth.shape), 0)
        cell = jnp.clip(scores * size, 0, size - 1).astype(jnp.int32)
        # Two more cells count what is not a number, and what is out of range.
        is_sound = (scores >= 0) & (scores <= 1) & ((truth == 0) | (truth == 1))
        cell = jnp.where(is_sound, cell, jnp.where(jnp.isnan(scores), size, size + 1))
        zeros = jnp.zeros((2, size + 2), trees.total_dtype())
        return zeros.at[(truth == 1).astype(jnp.int32), cell].add(each)

    def finish(counts: np.ndarray) -> float:
        if counts[:, -1].any():
            raise UsageError(
                "auroc with bins needs probabilities from 0 to 1, and labels that are 0 or 1. "
                "Give logits to jax.nn.sigmoid first."
            )
        area = roc_area(*counts[:, :-2])  # The bins ascend, so the two classes swap places.
        return np.nan if counts[:, -2].any() else area

    return _Totals(count, finish)


def roc_area(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The area under the ROC curve, from each class's weight by score, from the highest down."""
    ranked_right = negatives * (positives.cumsum() - positives / 2)
    return ranked_right.sum() / (positives.sum() * negatives.sum())


def _pairs(
    predictions: ArrayLike,
    labels: ArrayLike,
    classes: int | None,
    weights: ArrayLike | None,
    rows: int,
) -> Any:
    """The true classes, the predicted ones, and each pair's weight."""
    if not isinstance(classes, int | np.integer) or classes < 2:
        raise UsageError("needs the number of classes, as in classes=10. A mask goes in weights=.")
    predictions, labels = per_row(predictions, rows), per_row(labels, rows)
    if predictions.shape != labels.shape or jnp.issubdtype(predictions.dtype, jnp.floating):
        raise UsageError(
            f"has {predictions.dtype} predictions {predictions.shape} for labels {labels.shape}. "
            "Give a class for each label, such as logits.argmax(-1)."
        )
    pair = jnp.stack([labels.astype(jnp.int32), predictions.astype(jnp.int32)])
    # Labels outside the classes, such as -100, mark positions to ignore.
    counts = ((pair >= 0) & (pair < classes)).all(0)
    return *pair, jnp.where(counts, spread(weights, labels.shape), 0)
