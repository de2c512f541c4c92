"""The metrics that users return beside their loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.configs.errors import UsageError
from meshfit.metrics.mean import Mean, Metric, Rows, add_means, weigh


class _Totals(Metric):
    def __init__(self, count: Callable[[Rows], jax.Array], finish: Callable[..., Any]) -> None:
        self.count = count
        self.finish = finish

    def totals(self, rows: Rows) -> jax.Array:
        return self.count(rows)


class Sum(Metric):
    """`finish(values summed over all examples)`. Axes after the first are kept.

    `finish` gets a NumPy array on the host, so it must not use values from inside `loss`.
    """

    def __init__(self, values: Any, finish: Callable[[np.ndarray], Any] = np.asarray) -> None:
        self.values = values
        self.finish = finish

    def totals(self, rows: Rows) -> jax.Array:
        values = rows.own(self.values)
        return weigh(values, rows.weights(None, values.shape)).sum(0)


def perplexity(losses: Any, weights: Any = None) -> Metric:
    """The exponential of the mean of `losses`, which are cross-entropies in nats."""
    mean = losses if isinstance(losses, Mean) else Mean(losses, weights)
    return _Totals(mean.totals, lambda totals: np.exp(add_means(totals)))


def confusion_matrix(predictions: Any, labels: Any, classes: int, weights: Any = None) -> Metric:
    """Counts, with a row for each true class and a column for each predicted one."""

    def finish(counts: np.ndarray) -> np.ndarray:
        return counts if (counts % 1).any() else counts.astype(np.int64)

    return _Totals(functools.partial(_confusion, predictions, labels, classes, weights), finish)


def f1(
    predictions: Any,
    labels: Any,
    classes: int | None = None,
    weights: Any = None,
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
        seen = counts.sum(0) + counts.sum(1)
        scores = 2 * np.diag(counts) / np.where(seen, seen, 1)
        return scores[1] if average == "binary" else scores.sum() / max(np.count_nonzero(seen), 1)

    return _Totals(functools.partial(_confusion, predictions, labels, classes, weights), finish)


def _confusion(predictions: Any, labels: Any, classes: Any, weights: Any, rows: Rows) -> jax.Array:
    if not isinstance(classes, int | np.integer) or classes < 2:
        raise UsageError("needs the number of classes, as in classes=10. A mask goes in weights=.")
    predictions, labels = rows.own(predictions), rows.own(labels)
    if predictions.shape != labels.shape or jnp.issubdtype(predictions.dtype, jnp.floating):
        raise UsageError(
            f"has {predictions.dtype} predictions {predictions.shape} for labels {labels.shape}. "
            "Give a class for each label, such as logits.argmax(-1)."
        )
    cells = (labels.astype(jnp.int32), predictions.astype(jnp.int32))
    # Labels outside the classes, such as -100, mark positions to ignore.
    return (
        jnp.zeros((classes, classes), trees.total_dtype())
        .at[cells]
        .add(rows.weights(weights, labels.shape), mode="drop", wrap_negative_indices=False)
    )
