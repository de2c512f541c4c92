"""The training step: one pure function, the same under every strategy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshfit.metrics.totals import Totals
from meshfit.model.blueprint import Arrays
from meshfit.model.state import State
from meshfit.step import norms, wrapped
from meshfit.step.forms import Form
from meshfit.step.gradients import gradients, normalise
from meshfit.step.keys import Purpose, random_key
from meshfit.step.objective import Objective
from meshfit.step.update import update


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
    optimizer: wrapped.Optimizer
    # The learning rate by update count, if the optimizer is meshfit's own.
    schedule: Callable[[Any], Any] | None
    gradient_shardings: dict[str, jax.sharding.NamedSharding]
    form: Form

    def __call__(self, state: State, shards: Any) -> tuple[State, Totals]:
        """`shards` has the axes (shard, row, ...)."""
        key = random_key(self.objective.config.seed, Purpose.TRAIN, state.step)
        grads, written, totals = self.gradients(state, shards, key)
        loss = normalise(totals.terms[:, 0], totals.terms[:, 1])
        slots = self.objective.blueprint.slots
        grads = {name: grad.astype(slots[name].dtype) for name, grad in grads.items()}
        norm, is_finite = self._measure(list(grads.values()))
        nans = [_has_nan(written.get(name)) for name in self.objective.blueprint.variables]
        faults = jnp.concatenate([~is_finite, jnp.array(nans, bool)])
        bad = ~jnp.isfinite(loss) | faults.any()

        def updated(old: State) -> State:
            return update(self.objective, self.optimizer, old, grads, written, loss)

        new = self._only_if(~(bad | state.halted), updated, state)

        halted = state.halted | (bad & (state.skipped >= self.objective.config.skip_nonfinite))
        status = Status(
            grad_norm=norm,
            learning_rate=self._learning_rate(state, new),
            bad_loss=~jnp.isfinite(loss),
            bad_array=jnp.where(faults.any(), faults.argmax(), -1),
            halted=halted,
        )
        new = dataclasses.replace(
            new, step=state.step + ~halted, skipped=state.skipped + (bad & ~halted), halted=halted
        )
        report = jnp.concatenate([totals.values, jnp.array(status, totals.values.dtype)])
        return new, Totals(report, totals.entries)

    def gradients(self, state: State, shards: Any, key: jax.Array) -> tuple[Arrays, Arrays, Totals]:
        return gradients(self.objective, self.gradient_shardings, self.form, state, shards, key)

    def _measure(self, grads: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Their global norm, and whether each is finite. The squares of a finite one may not be."""
        plain = norms.squares(grads)
        if self.form.branches:
            shrink = functools.partial(norms.squares, grads, shrunk=True)
            shrunk = jax.lax.cond(jnp.isfinite(plain.sum()), lambda: plain, shrink)
        else:
            shrunk = norms.squares(grads, shrunk=True)
        return norms.from_squares(plain, shrunk), jnp.isfinite(shrunk)

    def _only_if(self, sound: jax.Array, change: Callable[[State], State], state: State) -> State:
        if self.form.branches:
            # With its two arms swapped, jax 0.10 would hold the old and the new state at once.
            return jax.lax.cond(sound, change, lambda unchanged: unchanged, state)
        return jax.tree.map(functools.partial(jax.lax.select, sound), change(state), state)

    @property
    def guarded(self) -> list[str]:
        blueprint = self.objective.blueprint
        return [f"the gradient of {n}" for n in sorted(blueprint.trainable)] + blueprint.variables

    def _learning_rate(self, old: State, new: State) -> Any:
        if self.schedule:
            return self.schedule(old.step - old.skipped)
        rate = wrapped.injected_rate(new.opt_state)
        return jnp.nan if rate is None else rate


def _has_nan(array: jax.Array | None) -> Any:
    # Not infinity, which a running minimum or an attention mask may rightly hold.
    if array is None or not jnp.issubdtype(array.dtype, jnp.inexact):
        return False
    return jnp.isnan(array).any()
