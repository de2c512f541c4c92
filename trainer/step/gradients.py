"""The whole batch's gradients, wherever its rows are.

The loss is a sum of terms, each `sum(values * weights) / sum(weights)` over the whole batch.
With the denominators known, the gradient is a plain sum over rows, so it makes no difference
how the rows are split over devices and microbatches. A loss that is not proven to be such a sum
is one term, and is given the whole batch.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from meshfit import trees
from meshfit.metrics.totals import Collected, Tally, Totals
from meshfit.model.site import Site
from meshfit.model.spec import Arrays
from meshfit.step.forms import Form
from meshfit.step.microbatches import interleave
from meshfit.step.objective import Inputs, Objective
from meshfit.step.partial_sums import PartialSums, Spread
from meshfit.step.rewrites import call_rewritten, print_once, rules_for, trace_rewritten
from meshfit.step.routes import Route
from meshfit.strategies import Strategy
from meshfit.trees import Batch


class Gradients(NamedTuple):
    """What one batch gives, for all of its rows."""

    grads: Arrays
    written: Arrays  # The variables that the loss assigned.
    totals: Totals
    collected: Collected


@dataclasses.dataclass(frozen=True)
class Differentiator:
    """Takes one phase's gradients, for the parameters that `shardings` names."""

    objective: Objective
    strategy: Strategy
    route: Route
    shardings: dict[str, NamedSharding]
    form: Form
    # Keeps small cotangents within float16's range. The gradients are divided by it again.
    loss_scale: jax.Array | None

    def __call__(self, arrays: Arrays, step: jax.Array, shards: Batch, key: jax.Array) -> Gradients:
        """`shards` has the axes (shard, row, ...), and may end in padding."""
        strategy, overwritten = self.strategy, self.objective.spec.overwritten
        batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), shards)
        whole = Inputs(batch, step, key, training=True)
        if self.route.accumulates == 1:
            grads, written, totals, collected = self._backward(arrays, whole, 0, None)
        else:
            grads, written, totals, collected = self._accumulate(arrays, whole)
        # The gradient of FP8's scales and histories is their new value, made of maxima.
        for name in overwritten:
            largest = grads.pop(name)
            largest = jax.lax.pmax(largest, strategy.axis_name) if strategy.axis_name else largest
            written[name] = largest.astype(arrays[name].dtype)
        grads, totals = strategy.sum((grads, totals))
        if self.loss_scale is not None:
            grads = {name: grad / self.loss_scale for name, grad in grads.items()}
        return Gradients(grads, written, totals, jax.tree.map(strategy.gather, collected))

    def _trained(self, arrays: Arrays) -> Arrays:
        return {n: arrays[n] for n in (*self.shardings, *self.objective.spec.overwritten)}

    @functools.cached_property
    def _sums(self) -> PartialSums:
        return PartialSums(self.objective.site, self.route.rows // self.route.accumulates)

    @functools.cached_property
    def _spreads(self) -> dict[str, Spread]:
        """While microbatches accumulate, devices that each hold a whole gradient keep their own."""
        free = {name: self._sums.free(x.spec) for name, x in self.shardings.items()}
        return {name: Spread(n if self.route.accumulates > 1 else 0, n) for name, n in free.items()}

    def _laid_out(self, grads: Arrays, in_parts: bool = True) -> Arrays:
        grads = jax.tree.map(lambda x: x.astype(trees.wide(x.dtype)), grads)
        shardings = {
            name: self._sums.sharding(x, self._spreads[name].kept * in_parts)
            for name, x in self.shardings.items()
        }
        return grads | self.strategy.constrain({n: grads[n] for n in shardings}, shardings)

    def _loss(self, arrays: Arrays, whole: Inputs, index: ArrayLike) -> tuple[Tally, Arrays]:
        """The loss of one microbatch, without its padding."""
        count = self.route.accumulates
        batch = jax.tree.map(
            lambda x: x.reshape(len(x) // count, count, *x.shape[1:])[:, index], whole.batch
        )
        batch = first_rows(batch, self.route.rows // count, self.objective.site)
        key = jax.random.fold_in(whole.key, index)
        tally, changes = self.objective.loss(arrays, Inputs(batch, whole.step, key, training=True))
        # Flax's transforms assign parameters too, unchanged.
        return tally, {n: changes[n] for n in self.objective.spec.variables if n in changes}

    def _backward(
        self, arrays: Arrays, whole: Inputs, index: ArrayLike, weights: jax.Array | None
    ) -> Gradients:
        """One microbatch's share. Without `weights`, all have the same denominators."""

        def share_of_loss(trained: Arrays) -> tuple[jax.Array, Any]:
            tally, written = self._loss(arrays | trained, whole, index)
            own = self.route.accumulates * tally.weights
            share = normalise(tally.sums, self.strategy.sum(own) if weights is None else weights)
            return share, (written, tally.totals, tally.collected)

        def gradient(trained: Arrays) -> Any:
            share, pull_back, (written, *metrics) = jax.vjp(share_of_loss, trained, has_aux=True)
            # Metrics first. Left for last, they keep the logits alive through the whole pass.
            seed = jnp.full_like(share, 1 if self.loss_scale is None else self.loss_scale)
            seed, metrics = jax.lax.optimization_barrier((seed, metrics))
            return pull_back(seed)[0], written, *metrics

        grads, *rest = self._rewritten(gradient, self._trained(arrays))
        return Gradients(self._laid_out(grads), *rest)

    def _rewritten(self, gradient: Callable[[Arrays], Any], trained: Arrays) -> Any:
        """`gradient(trained)`, with its first result, the gradients, held as `_spreads`."""
        site = self.objective.site
        rules = rules_for(site, self.form.rewrites, self._sums.rows)
        rules += [print_once] if self.route.prints else []
        # In float16, whether a sum over rows is in range would depend on how they are split.
        has_float16 = self.loss_scale is not None or any(
            x.dtype == "float16" for x in trained.values()
        )
        if site.mesh is None and not has_float16:
            return call_rewritten(gradient, trained, rules)
        traced, shapes = trace_rewritten(gradient, trained, rules)
        wanted = [self._spreads.get(name) for name in sorted(trained)]
        wanted += [None] * len(jax.tree.leaves(shapes[1:]))
        shardings = [self.shardings.get(name) for name in sorted(trained)]
        arguments = jax.tree.leaves(trained)
        results = self._sums.call(traced, tuple(wanted), *arguments, shardings=shardings)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _accumulate(self, arrays: Arrays, whole: Inputs) -> Gradients:
        """Gradient accumulation. Variables other than batch statistics are written once: each
        microbatch starts from the same value, and assigns the same one."""
        spec, route = self.objective.spec, self.route
        weights = None if route.has_fixed_weights else self._denominators(arrays, whole)

        def combine(name: str, a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.maximum(a, b) if name in spec.overwritten else a + b

        def add(before: tuple[Arrays, Arrays], index: jax.Array) -> Any:
            carried = {name: before[1][name] for name in route.carried}
            found = self._backward(arrays | carried, whole, index, weights)
            sums = {name: combine(name, x, found.grads[name]) for name, x in before[0].items()}
            return (sums, before[1] | found.written), (found.totals, found.collected)

        trained = self._trained(arrays)
        variables = {name: arrays[name] for name in spec.variables if name not in trained}
        parts = {name: self._sums.parts(x.kept) for name, x in self._spreads.items() if x.kept}
        shapes = {name: (n, *trained[name].shape) for name, n in parts.items()}
        zeros = {name: jnp.zeros_like(x, shape=shapes.get(name)) for name, x in trained.items()}
        start = self._laid_out(zeros), variables
        (grads, written), each = jax.lax.scan(add, start, jnp.arange(route.accumulates))
        grads = self._laid_out(grads | {name: grads[name].sum(0) for name in parts}, in_parts=False)
        totals = jax.tree.map(lambda x: x.sum(0), each[0])
        return Gradients(grads, written, totals, jax.tree.map(interleave, each[1]))

    def _denominators(self, arrays: Arrays, whole: Inputs) -> jax.Array:
        """A forward pass, of which the compiler keeps only what the weights need."""

        def one(carried: Arrays, index: jax.Array) -> tuple[Arrays, jax.Array]:
            tally, written = self._loss(arrays | carried, whole, index)
            return {name: written.get(name, x) for name, x in carried.items()}, tally.weights

        start = {name: arrays[name] for name in self.route.carried}
        each = jax.lax.scan(one, start, jnp.arange(self.route.accumulates))[1]
        return self.strategy.sum(each.sum(0))


def first_rows(batch: Batch, rows: int, site: Site) -> Batch:
    """A batch without the padding that let it be split evenly. The compiler splits it unevenly."""
    return jax.tree.map(lambda x: site.pin_rows(x[:rows]) if len(x) > rows else x, batch)


def normalise(sums: jax.Array, weights: jax.Array) -> jax.Array:
    """The loss, from its terms' weighted sums and total weights. A term with no weight is 0."""
    return jnp.sum(sums / jnp.where(weights == 0, 1, weights))
