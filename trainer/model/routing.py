"""The routing statistics that `Experts` sows, for the load-balancing loss and the log."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshfit import trees
from meshfit.metrics.mean import Metric

# A key of a parameter's metadata. It marks the array's last three axes as (expert, in, out), and
# holds their sharding annotation.
EXPERT_AXES = "expert_axes"
# The name that `Imbalance` is logged under.
IMBALANCE = "expert_imbalance"


class Routing(nnx.Intermediate):
    """For each call of `Experts`, an array with the axes (..., row, 2, expert).

    The two are an expert's probability summed over the row's tokens, and how many of them it got.
    """


def routings(model: nnx.Module, rows: int) -> list[jax.Array] | None:
    """Every `Routing`, with the axes (row, call, 2, expert). None if one lacks the batch's rows."""
    records = jax.tree.leaves(nnx.state(model, Routing))
    if any(x.shape[-3] % rows for x in records):
        return None
    # Where rows and positions were flattened together, each row has a run of the tokens.
    by_row = (x.reshape(-1, rows, x.shape[-3] // rows, *x.shape[-2:]).sum(2) for x in records)
    return [x.swapaxes(0, 1) for x in by_row]


class Imbalance(Metric):
    """The busiest expert's load over the mean load, in the layer where that is largest."""

    def __init__(self, records: list[jax.Array]) -> None:
        self._loads = [jax.lax.stop_gradient(x[:, :, 1]) for x in records]
        self.finish = _worst

    def totals(self, rows: int) -> jax.Array:
        widest = max(x.shape[-1] for x in self._loads)
        loads = [x.astype(trees.total_dtype()).sum(0) for x in self._loads]
        # A row for each call: the loads, and then their mean.
        columns = [
            [jnp.pad(x, ((0, 0), (0, widest - x.shape[-1]))), x.mean(-1, keepdims=True)]
            for x in loads
        ]
        return jnp.block(columns)


def _worst(totals: np.ndarray) -> float:
    used = totals[totals[:, -1] > 0]
    return float((used.max(-1) / used[:, -1]).max(initial=1.0))
