"""The training step: one pure function, the same under every strategy.

The loss is a sum of terms, each `sum(values * weights) / sum(weights)` over the whole batch.
With the denominators known, the gradient is a plain sum over rows, so it makes no difference
how the rows are split over devices and microbatches, or how many padding rows are added.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshfit import optimizers, trees
from meshfit.forms import Form
from meshfit.model.blueprint import Arrays, strong
from meshfit.objective import Inputs, Objective, Purpose, random_key
from meshfit.rewrites import call_rewritten
from meshfit.state import State
from meshfit.strategies import Strategy
from meshfit.totals import Tally, Totals


class Status(NamedTuple):
    """What a step reports after its metrics' totals."""

    grad_norm: Any
    learning_rate: Any  # NaN if the optimizer does not tell.
    bad_loss: Any
    bad_array: Any  # An index into `Step.guarded`, or -1.
    halted: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    objective: Objective
    strategy: Strategy
    optimizer: optax.GradientTransformationExtraArgs
    # The learning rate by update count, if the optimizer is meshfit's own.
    schedule: Callable[[Any], Any] | None
    gradient_shardings: dict[str, jax.sharding.NamedSharding]
    form: Form

    def __call__(self, state: State, shards: Any) -> tuple[State, Totals]:
        """`shards` has the axes (shard, row, ...)."""
        key = random_key(self.objective.config.seed, Purpose.TRAIN, state.step)
        grads, written, totals = self.gradients(state, shards, key)
        loss = _normalise(totals.terms[:, 0], totals.terms[:, 1])
        squares = jnp.stack([jnp.sum(jnp.abs(grad) ** 2) for grad in grads.values()])
        nans = [_has_nan(written.get(name)) for name in self.objective.blueprint.variables]
        faults = jnp.concatenate([~jnp.isfinite(squares), jnp.array(nans, bool)])
        bad = ~jnp.isfinite(loss) | faults.any()

        update = functools.partial(self.update, grads=grads, written=written, loss=loss)
        new = self._only_if(~(bad | state.halted), update, state)

        halted = state.halted | (bad & (state.skipped >= self.objective.config.skip_nonfinite))
        status = Status(
            grad_norm=jnp.sqrt(squares.sum()),
            learning_rate=self._learning_rate(state, new),
            bad_loss=~jnp.isfinite(loss),
            bad_array=jnp.where(faults.any(), faults.argmax(), -1),
            halted=halted,
        )
        new = dataclasses.replace(
            new, step=state.step + ~halted, skipped=state.skipped + (bad & ~halted), halted=halted
        )
        report = jnp.concatenate([totals.values, jnp.array(status, jnp.float32)])
        return new, Totals(report, totals.entries)

    def _only_if(self, sound: jax.Array, update: Callable[[State], State], state: State) -> State:
        if self.form.branches:
            # With its two arms swapped, jax 0.10 would hold the old and the new state at once.
            return jax.lax.cond(sound, update, lambda unchanged: unchanged, state)
        return jax.tree.map(functools.partial(jax.lax.select, sound), update(state), state)

    @property
    def guarded(self) -> list[str]:
        blueprint = self.objective.blueprint
        return [f"the gradient of {n}" for n in sorted(blueprint.trainable)] + blueprint.variables

    def gradients(self, state: State, shards: Any, key: jax.Array) -> tuple[Arrays, Arrays, Totals]:
        """The whole batch's gradients and totals, and the variables that the model wrote."""
        blueprint, count = self.objective.blueprint, self.objective.config.microbatches
        arrays = state.model_arrays()
        trained = {name: arrays[name] for name in blueprint.trainable}
        microbatches = self._microbatches(shards)

        def forward(trained: Arrays, variables: Arrays, index: Any) -> tuple[Tally, Arrays]:
            batch, mask = jax.tree.map(lambda x: x[:, index], microbatches)
            inputs = Inputs(batch, mask, state.step, jax.random.fold_in(key, index), training=True)
            return self.objective.loss(arrays | trained | variables, inputs)

        def backward(variables: Arrays, index: Any, weights: jax.Array | None) -> Any:
            def share_of_loss(trained: Arrays) -> tuple[jax.Array, Any]:
                tally, written = forward(trained, variables, index)
                whole = self.strategy.sum(tally.weights) if weights is None else weights
                return _normalise(tally.sums, whole), (written, tally.totals)

            def gradient(trained: Arrays) -> Any:
                share, pull_back, (written, totals) = jax.vjp(share_of_loss, trained, has_aux=True)
                # Metrics first. Left for last, they keep the logits alive through the whole pass.
                one, totals = jax.lax.optimization_barrier((jnp.ones_like(share), totals))
                return pull_back(one)[0], (written, totals)

            grads, rest = (
                call_rewritten(gradient, trained) if self.form.rewrites else gradient(trained)
            )
            grads = jax.tree.map(_at_least_float32, grads)
            return self.strategy.constrain(grads, self.gradient_shardings), *rest

        if count == 1:
            grads, written, totals = backward({}, 0, None)
        else:
            variables = {name: arrays[name] for name in blueprint.variables}

            # The denominators come first. Weights from the data compile to no more than a sum.
            def weigh(variables: Arrays, index: jax.Array) -> tuple[Arrays, jax.Array]:
                tally, written = forward(trained, variables, index)
                return variables | written, tally.weights

            weights = self.strategy.sum(jax.lax.scan(weigh, variables, jnp.arange(count))[1].sum(0))

            def accumulate(carry: tuple[Arrays, Arrays], index: jax.Array) -> Any:
                grads, written, totals = backward(carry[1], index, weights)
                return (jax.tree.map(jnp.add, carry[0], grads), carry[1] | written), totals

            zeros = jax.tree.map(lambda x: _at_least_float32(jnp.zeros_like(x)), trained)
            start = self.strategy.constrain(zeros, self.gradient_shardings), variables
            (grads, written), each = jax.lax.scan(accumulate, start, jnp.arange(count))
            totals = jax.tree.map(lambda x: x.sum(0), each)
        grads, totals = self.strategy.sum((grads, totals))
        return grads, written, totals

    def _microbatches(self, shards: Any) -> tuple[Any, jax.Array]:
        """The rows and their mask, with axes (row, microbatch, ...).

        Row i goes to microbatch i mod k. That is the same on every topology, and no row has to
        leave its device.
        """
        config = self.objective.config
        count, rows = jax.tree.leaves(shards)[0].shape[:2]
        mask = jnp.ones((count, rows), bool)
        if rows * self.strategy.shards > config.batch_size:
            index = self.strategy.first_shard() * rows + jnp.arange(count * rows)
            mask = (index < config.batch_size).reshape(count, rows)
        shape = (count * rows // config.microbatches, config.microbatches)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[2:]), (shards, mask))

    def update(self, state: State, grads: Arrays, written: Arrays, loss: jax.Array) -> State:
        blueprint, decay = self.objective.blueprint, self.objective.config.ema_decay
        arrays = state.model_arrays() | written
        params = blueprint.nest(arrays, blueprint.trainable)
        grads = {name: grad.astype(arrays[name].dtype) for name, grad in grads.items()}
        updates, opt_state = self.optimizer.update(
            blueprint.nest(grads, blueprint.trainable), state.opt_state, params, value=loss
        )
        arrays |= trees.named(optax.apply_updates(params, updates))
        arrays |= self.objective.after_update(arrays, state.step)
        new = dataclasses.replace(
            state,
            params=blueprint.nest(arrays, blueprint.parameters),
            variables=blueprint.nest(arrays, blueprint.variables),
            opt_state=opt_state,
            ema=trees.map_named(lambda n, old: old + (1 - decay) * (arrays[n] - old), state.ema),
        )
        # Some optimizers promote their state, which would change the next step's signature.
        return jax.tree.map(lambda x, old: strong(x, old.dtype), new, state)

    def _learning_rate(self, old: State, new: State) -> Any:
        if self.schedule:
            return self.schedule(old.step - old.skipped)
        rate = optimizers.injected_rate(new.opt_state)
        return jnp.nan if rate is None else rate


def _normalise(sums: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(sums / jnp.where(weights == 0, 1, weights))


def _at_least_float32(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _has_nan(array: jax.Array | None) -> Any:
    # Not infinity, which a running minimum or an attention mask may rightly hold.
    if array is None or not jnp.issubdtype(array.dtype, jnp.inexact):
        return False
    return jnp.isnan(array).any()
