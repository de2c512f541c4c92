"""The whole batch's gradients, wherever its rows are.

The loss is a sum of terms, each `sum(values * weights) / sum(weights)` over the whole batch.
With the denominators known, the gradient is a plain sum over rows, so it makes no difference
how the rows are split over devices and microbatches, or how many padding rows are added.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshfit import trees
from meshfit.metrics.totals import Totals
from meshfit.model.blueprint import Arrays
from meshfit.step.forms import Form
from meshfit.step.microbatches import Microbatches, Wholes, carry
from meshfit.step.objective import Inputs, Objective
from meshfit.step.rewrites import call_rewritten

# The gradients, the variables that the model wrote, and the totals.
Gradients = tuple[Arrays, Arrays, Totals]


@dataclasses.dataclass(frozen=True)
class _Known:
    """What a microbatch's backward pass has to be told about the whole batch."""

    weights: jax.Array | None = None  # The denominators.
    carried: Sequence[str] = ()  # The variables that one microbatch hands to the next.
    wholes: Wholes = None  # What `ctx.gather` gives.
    # For each of those, the whole loss's gradient, with the axes (microbatch, row, ...).
    pulls: Sequence[Any] = ()


def gradients(
    objective: Objective,
    shardings: dict[str, Any],
    form: Form,
    arrays: Arrays,
    step: jax.Array,
    shards: Any,
    key: jax.Array,
) -> Gradients:
    """Of the parameters that `shardings` names."""
    blueprint, view = objective.blueprint, objective.view
    trained = {name: arrays[name] for name in (*shardings, *blueprint.overwritten)}
    whole = Inputs(*_rows(objective, shards), step, key, training=True)
    parts = Microbatches(objective, objective.loss, whole)
    known = _look_ahead(parts, arrays) if parts.count > 1 else _Known()

    def laid_out(grads: Arrays) -> Arrays:
        return grads | view.constrain({name: grads[name] for name in shardings}, shardings)

    def backward(variables: Arrays, index: Any) -> Gradients:
        def share_of_loss(trained: Arrays) -> tuple[jax.Array, Any]:
            tally, written, given = parts.call(arrays | trained | variables, index, known.wholes)
            weights = view.sum(tally.weights) if known.weights is None else known.weights
            share = normalise(tally.sums, weights)
            for rows, pull in zip(given, known.pulls, strict=True):
                if pull is not None:
                    share += jnp.real(rows * pull[index]).sum(dtype=share.dtype)
            return share, (written, tally.totals)

        def gradient(trained: Arrays) -> Any:
            share, pull_back, (written, totals) = jax.vjp(share_of_loss, trained, has_aux=True)
            # Metrics first. Left for last, they keep the logits alive through the whole pass.
            one, totals = jax.lax.optimization_barrier((jnp.ones_like(share), totals))
            return pull_back(one)[0], (written, totals)

        grads, (written, totals) = (
            call_rewritten(gradient, trained) if form.rewrites else gradient(trained)
        )
        return laid_out(jax.tree.map(_at_least_float32, grads)), written, totals

    def combine(name: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.maximum(a, b) if name in blueprint.overwritten else a + b

    def accumulate(before: tuple[Arrays, Arrays], index: jax.Array) -> Any:
        grads, written, totals = backward({n: before[1][n] for n in known.carried}, index)
        sums = {name: combine(name, x, grads[name]) for name, x in before[0].items()}
        return (sums, carry(before[1], written)), totals

    if parts.count == 1:
        grads, written, totals = backward({}, 0)
    else:
        zeros = jax.tree.map(lambda x: _at_least_float32(jnp.zeros_like(x)), trained)
        start = laid_out(zeros), {n: arrays[n] for n in blueprint.variables if n not in trained}
        (grads, written), each = jax.lax.scan(accumulate, start, jnp.arange(parts.count))
        totals = jax.tree.map(lambda x: x.sum(0), each)
    # What comes back for FP8's scales and histories is their new value, made of largest magnitudes.
    written |= {n: view.max(grads.pop(n)).astype(arrays[n].dtype) for n in blueprint.overwritten}
    grads, totals = view.sum((grads, totals))
    return grads, written, totals


def _look_ahead(parts: Microbatches, arrays: Arrays) -> _Known:
    """The compiler keeps only what is used of each pass: weights from the data cost a sum."""
    blueprint, view = parts.objective.blueprint, parts.objective.view
    carried = [name for name in blueprint.variables if name not in blueprint.overwritten]
    weights, given = parts.each(arrays, carried, None, lambda tally, given: (tally.weights, given))
    if not given:
        return _Known(view.sum(weights.sum(0)), carried)
    carried = parts.per_microbatch(arrays, parts.join(given))
    given = parts.each(arrays, carried, None, lambda _, given: given)
    wholes = parts.join(given)
    weights = view.sum(parts.each(arrays, carried, wholes, lambda tally, _: tally.weights).sum(0))
    moving = {i: x for i, x in enumerate(wholes) if jnp.issubdtype(x.dtype, jnp.inexact)}

    def pull(before: tuple[Any, Arrays], index: jax.Array) -> tuple[Any, None]:
        def share_of_loss(moving: dict[int, jax.Array]) -> tuple[jax.Array, Arrays]:
            now = [moving.get(i, x) for i, x in enumerate(wholes)]
            tally, written, _ = parts.call(arrays | before[1], index, now)
            return normalise(tally.sums, weights), written

        pulls, written = jax.grad(share_of_loss, has_aux=True)(moving)
        return (jax.tree.map(jnp.add, before[0], pulls), carry(before[1], written)), None

    zeros = jax.tree.map(lambda x: _at_least_float32(jnp.zeros_like(x)), moving)
    start = zeros, {name: arrays[name] for name in carried}
    (sums, _), _ = jax.lax.scan(pull, start, jnp.arange(parts.count))
    pulls: list[Any] = [None] * len(wholes)
    for i, total in sums.items():
        scatter = jax.vjp(lambda x: parts.join([x])[0], _at_least_float32(given[i]))[1]
        (pulls[i],) = scatter(total)
    return _Known(weights, carried, wholes, pulls)


def _rows(objective: Objective, shards: Any) -> tuple[Any, jax.Array]:
    """The rows in sight, and their mask."""
    config, view = objective.config, objective.view
    count, rows = jax.tree.leaves(shards)[0].shape[:2]
    mask = jnp.ones(count * rows, bool)
    if rows * view.shards > config.batch_size:
        mask = view.first_shard() * rows + jnp.arange(count * rows) < config.batch_size
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), shards), mask


def normalise(sums: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(sums / jnp.where(weights == 0, 1, weights))


def _at_least_float32(array: jax.Array) -> jax.Array:
    return array.astype(trees.wide(array.dtype))
