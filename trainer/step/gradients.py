"""The whole batch's gradients, wherever its rows are.

The loss is a sum of terms, each `sum(values * weights) / sum(weights)` over the whole batch.
With the denominators known, the gradient is a plain sum over rows, so it makes no difference
how the rows are split over devices and microbatches, or how many padding rows are added.
"""

from typing import Any

import jax
import jax.numpy as jnp

from meshfit import trees
from meshfit.metrics.totals import Tally, Totals
from meshfit.model.blueprint import Arrays
from meshfit.model.state import State
from meshfit.step.forms import Form
from meshfit.step.objective import Inputs, Objective
from meshfit.step.rewrites import call_rewritten


def gradients(
    objective: Objective, shardings: Any, form: Form, state: State, shards: Any, key: jax.Array
) -> tuple[Arrays, Arrays, Totals]:
    """The whole batch's gradients and totals, and the variables that the model wrote."""
    blueprint, count = objective.blueprint, objective.config.microbatches
    arrays, view = state.model_arrays(), objective.view
    trained = {name: arrays[name] for name in (*blueprint.trainable, *blueprint.overwritten)}
    microbatches = _microbatches(objective, shards)

    def laid_out(grads: Arrays) -> Arrays:
        return grads | view.constrain({name: grads[name] for name in shardings}, shardings)

    def forward(trained: Arrays, variables: Arrays, index: Any) -> tuple[Tally, Arrays]:
        batch, mask = jax.tree.map(lambda x: x[:, index], microbatches)
        inputs = Inputs(batch, mask, state.step, jax.random.fold_in(key, index), training=True)
        return objective.loss(arrays | trained | variables, inputs)

    def backward(variables: Arrays, index: Any, weights: jax.Array | None) -> Any:
        def share_of_loss(trained: Arrays) -> tuple[jax.Array, Any]:
            tally, written = forward(trained, variables, index)
            whole = view.sum(tally.weights) if weights is None else weights
            return normalise(tally.sums, whole), (written, tally.totals)

        def gradient(trained: Arrays) -> Any:
            share, pull_back, (written, totals) = jax.vjp(share_of_loss, trained, has_aux=True)
            # Metrics first. Left for last, they keep the logits alive through the whole pass.
            one, totals = jax.lax.optimization_barrier((jnp.ones_like(share), totals))
            return pull_back(one)[0], (written, totals)

        grads, rest = call_rewritten(gradient, trained) if form.rewrites else gradient(trained)
        grads = jax.tree.map(_at_least_float32, grads)
        return laid_out(grads), *rest

    if count == 1:
        grads, written, totals = backward({}, 0, None)
    else:
        variables = {name: arrays[name] for name in blueprint.variables if name not in trained}

        # The denominators come first. Weights from the data compile to no more than a sum.
        def weigh(variables: Arrays, index: jax.Array) -> tuple[Arrays, jax.Array]:
            tally, written = forward(trained, variables, index)
            return variables | written, tally.weights

        weights = view.sum(jax.lax.scan(weigh, variables, jnp.arange(count))[1].sum(0))

        def combine(name: str, a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.maximum(a, b) if name in blueprint.overwritten else a + b

        def accumulate(carry: tuple[Arrays, Arrays], index: jax.Array) -> Any:
            grads, written, totals = backward(carry[1], index, weights)
            return (
                {n: combine(n, x, grads[n]) for n, x in carry[0].items()},
                carry[1] | written,
            ), totals

        zeros = jax.tree.map(lambda x: _at_least_float32(jnp.zeros_like(x)), trained)
        start = laid_out(zeros), variables
        (grads, written), each = jax.lax.scan(accumulate, start, jnp.arange(count))
        totals = jax.tree.map(lambda x: x.sum(0), each)
    # What comes back for FP8's scales and histories is their new value, made of largest magnitudes.
    written |= {n: view.max(grads.pop(n)).astype(arrays[n].dtype) for n in blueprint.overwritten}
    grads, totals = view.sum((grads, totals))
    return grads, written, totals


def _microbatches(objective: Objective, shards: Any) -> tuple[Any, jax.Array]:
    """The rows and their mask, with axes (row, microbatch, ...).

    Row i goes to microbatch i mod k. That is the same on every topology, and no row has to
    leave its device.
    """
    config, view = objective.config, objective.view
    count, rows = jax.tree.leaves(shards)[0].shape[:2]
    mask = jnp.ones((count, rows), bool)
    if rows * view.shards > config.batch_size:
        index = view.first_shard() * rows + jnp.arange(count * rows)
        mask = (index < config.batch_size).reshape(count, rows)
    shape = (count * rows // config.microbatches, config.microbatches)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[2:]), (shards, mask))


def normalise(sums: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(sums / jnp.where(weights == 0, 1, weights))


def _at_least_float32(array: jax.Array) -> jax.Array:
    return array.astype(trees.wide(array.dtype))
