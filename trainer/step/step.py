"""The training step: one pure function, the same under every strategy."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.metrics.totals import Totals
from meshfit.model.spec import Arrays
from meshfit.model.state import State
from meshfit.step import array_norms, half_precision, norms, offloading, reports, spikes, wrapped
from meshfit.step.forms import Form
from meshfit.step.gradients import Differentiator, Gradients, normalise
from meshfit.step.objective import Objective
from meshfit.step.phases import ONLY, PhaseSpec
from meshfit.step.random_keys import Purpose, random_key
from meshfit.step.reports import Outcome, Report, Status
from meshfit.step.routes import Route
from meshfit.step.update import Changes, commit, optimize, widened_names
from meshfit.strategies import Strategy
from meshfit.trees import Batch, PyTree

# A phase's update, still to be made. It takes the state at the start of the step.
Pending = Callable[[State], Changes]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Takes the gradients of each phase, and updates the state unless the guard objects."""

    objective: Objective
    strategy: Strategy
    route: Route
    phases: list[PhaseSpec]
    gradient_shardings: dict[str, jax.sharding.NamedSharding]
    form: Form

    def __call__(self, state: State, shards: Batch) -> tuple[State, Report]:
        """`shards` has the axes (shard, row, ...)."""
        config = self.objective.config
        stored, state = state, trees.fetched(state)
        key = random_key(config.seed, Purpose.TRAIN, state.step)
        done, outcomes = Changes.of({}), {}
        for phase in self.phases:
            attempt = self.attempt if phase.every == 1 else self._attempt_if_due
            pending, outcomes[phase.name] = attempt(phase, state, done, shards, key)
            # The last update is left for the guard, so that it can be made in place.
            if phase is not self.phases[-1]:
                done = done.then(pending(state))
        bad_losses = jnp.stack([~jnp.isfinite(_loss(x.totals)) for x in outcomes.values()])
        faults = jnp.concatenate([outcome.faults for outcome in outcomes.values()])
        status = Status(
            _first(faults), _first(bad_losses), state.halted, self._has_overflowed(state, outcomes)
        )
        bad = bad_losses.any() | faults.any()
        sound = ~(bad | state.halted)
        if config.skip_spikes:
            sizes = jnp.stack([outcome.grad_norm for outcome in outcomes.values()])
            faulty = bad_losses | jnp.stack([x.faults.any() for x in outcomes.values()])
            spike = spikes.find(state, self.phases, sizes, faulty, config.skip_spikes)
            is_spike = spike.phase >= 0
            skipped = Status(-1, -1, state.halted, False, *spike)
            status = jax.tree.map(functools.partial(jnp.where, is_spike), skipped, status)
            bad, sound = bad & ~is_spike, sound & ~is_spike

        new, update_norms = self._updated(stored, lambda old: done.then(pending(old)), sound)
        if config.skip_spikes:
            new = spikes.noted(new, self.phases, sizes, spike, sound)
        if new.ema is None and new.ema_variables is not None:
            new = dataclasses.replace(new, ema_variables=self._statistics(new, shards, key, sound))

        if self._scales_loss:
            overflowed = status.overflowed
            scale = half_precision.next_loss_scale(state.loss_scale, state.step, sound, overflowed)
            new = dataclasses.replace(new, loss_scale=scale, overflows=state.overflows + overflowed)
            bad &= ~overflowed
        halted = state.halted | (bad & (state.skipped >= config.skip_nonfinite))
        rates = [_rates(phase, state, new) for phase in self.phases]
        if self._scales_loss:
            rates[0]["loss_scale"] = state.loss_scale
        new = dataclasses.replace(
            new, step=state.step + ~halted, skipped=state.skipped + (bad & ~halted), halted=halted
        )
        spec = self.objective.spec
        logged = {
            phase.name: array_norms.of_phase(spec, phase, outcomes[phase.name].grad_norms, own)
            for phase in self.phases
            if (own := update_norms.get(phase.name))
        }
        return new, reports.pack(outcomes, rates, logged, status._replace(halted=halted))

    def _updated(
        self, state: State, pending: Pending, sound: jax.Array
    ) -> tuple[State, dict[str, Arrays]]:
        """The state after a step that is `sound`, or else as it was, and `Changes.norms`."""

        def updated(old: State) -> State:
            new = commit(self.objective, old, changes := pending(old))
            if isinstance(new, array_norms.Measured):
                return dataclasses.replace(new, norms=changes.norms)
            return new

        if self.objective.config.log_norms:
            state = array_norms.Measured.of(state, self.objective.spec, self.phases)
        new = offloading.in_turns(functools.partial(self._only_if, sound, updated), state, sound)
        return (new.state(), new.norms) if isinstance(new, array_norms.Measured) else (new, {})

    @property
    def _scales_loss(self) -> bool:
        return self.objective.config.precision == "float16"

    def _has_overflowed(self, state: State, outcomes: dict[str, Outcome]) -> jax.Array:
        """Whether the first thing to go wrong was a gradient, with a loss scale to blame for it.

        A later phase sees the weights that an overflow has spoiled, so it proves nothing.
        """
        found = jnp.zeros((), bool)
        for phase in reversed(self.phases) if self._scales_loss else ():
            outcome, count = outcomes[phase.name], len(phase.trained)
            is_forward = ~jnp.isfinite(_loss(outcome.totals)) | outcome.faults[count:].any()
            found = ~is_forward & (outcome.faults[:count].any() | found)
        return found & ~state.halted & half_precision.can_be_lowered(state.loss_scale)

    def gradients(
        self, phase: PhaseSpec, state: State, arrays: Arrays, shards: Batch, key: jax.Array
    ) -> Gradients:
        """One phase's gradients in the step after `state`, for the model with `arrays`."""
        objective = dataclasses.replace(self.objective, phase=phase.name)
        shardings = {name: self.gradient_shardings[name] for name in phase.trained}
        scale = state.loss_scale if self._scales_loss else None
        differentiate = Differentiator(
            objective, self.strategy, self.route, shardings, self.form, scale
        )
        return differentiate(arrays, state.step, shards, key)

    def attempt(
        self, phase: PhaseSpec, state: State, done: Changes, shards: Batch, key: jax.Array
    ) -> tuple[Pending, Outcome]:
        """One phase's gradients, after the changes `done` by those before it, and its update."""
        spec, logs_norms = self.objective.spec, self.objective.config.log_norms
        dtypes = {name: spec.slots[name].dtype for name in sorted(phase.trained)}
        dtypes |= dict.fromkeys(widened_names(spec, phase), np.dtype("float32"))

        def take(arrays: Arrays) -> Gradients:
            found = self.gradients(phase, state, arrays, shards, key)
            return found._replace(grads={n: found.grads[n].astype(x) for n, x in dtypes.items()})

        def again(arrays: Arrays) -> tuple[jax.Array, Arrays]:
            found = take(arrays)
            return _loss(found.totals), found.grads

        grads, written, totals, collected = take(state.model_arrays() | done.arrays)
        norm, is_finite = self._measure(list(grads.values()))
        nans = [_has_nan(written.get(name)) for name in spec.variables]
        faults = jnp.concatenate([~is_finite, jnp.array(nans, bool)])
        each = array_norms.by_layer(spec, grads) if logs_norms else {}

        def pending(old: State) -> Changes:
            moved = optimize(spec, phase, old, done, grads, _loss(totals), again, logs_norms)
            return Changes.of(written).then(moved)

        return pending, Outcome(totals, collected, jnp.ones((), bool), norm, faults, each)

    def _attempt_if_due(
        self, phase: PhaseSpec, state: State, done: Changes, shards: Batch, key: jax.Array
    ) -> tuple[Pending, Outcome]:
        @jax.jit  # So that it is traced once.
        def take() -> tuple[Changes, Outcome]:
            pending, outcome = self.attempt(phase, state, done, shards, key)
            changes = pending(state)
            updated = changes.updated[phase.name]
            flag = outcome.ran if updated is None else updated
            return changes._replace(updated={phase.name: flag}), outcome

        def leave() -> tuple[Changes, Outcome]:
            like, outcome = jax.tree.map(jnp.zeros_like, take.eval_shape())
            arrays = state.model_arrays() | done.arrays
            same = {name: arrays[name] for name in like.arrays}
            remainders = trees.named(state.remainders) | done.remainders
            left = {name: remainders[name] for name in like.remainders}
            opt_states = {phase.name: phase.state_in(state.opt_state)}
            return Changes(same, left, opt_states, like.updated, like.norms), outcome

        changes, outcome = jax.lax.cond((state.step + 1) % phase.every == 0, take, leave)
        return lambda _: changes, outcome

    def _statistics(self, state: State, shards: Batch, key: jax.Array, sound: jax.Array) -> PyTree:
        """The batch statistics at the weights that a schedule-free optimizer is evaluated with.

        That takes a forward pass of its own. The compiler drops the backward one.
        """
        arrays = state.model_arrays() | evaluation_stand_ins(state)
        for phase in self.phases:
            written = self.gradients(phase, state, arrays, shards, key).written
            is_due = sound & ((state.step + 1) % phase.every == 0)
            own = written.keys() & set(self.objective.spec.statistics)
            arrays |= {name: jax.lax.select(is_due, written[name], arrays[name]) for name in own}
        return trees.map_named(lambda name, x: arrays[name].astype(x.dtype), state.ema_variables)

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


def describe_faults(status: Status, phases: list[PhaseSpec], variables: list[str]) -> list[str]:
    """What was not finite in a step."""

    def within(phase: PhaseSpec) -> str:
        return "" if phase.name == ONLY else f" in phase {phase.name!r}"

    guarded = [
        what + within(phase)
        for phase in phases
        for what in (*(f"the gradient of {name}" for name in sorted(phase.trained)), *variables)
    ]
    losses = [f"the loss{within(phase)}" for phase in phases]
    found = ((losses, status.bad_loss), (guarded, status.fault))
    return [names[int(index)] for names, index in found if index >= 0]


def evaluation_stand_ins(state: State) -> Arrays:
    """The arrays that replace the live ones in evaluation: an average, or the optimizer's own."""
    live, averages = state.model_arrays(), trees.named(state.ema) | trees.named(state.ema_variables)
    if state.ema is None:
        averages |= wrapped.evaluation_params(trees.fetched(state.opt_state), live)
    return {name: x.astype(live[name].dtype) for name, x in averages.items()}


def _loss(totals: Totals) -> jax.Array:
    return normalise(totals.terms[:, 0], totals.terms[:, 1])


def _first(flags: jax.Array) -> jax.Array:
    return jnp.where(flags.any(), flags.argmax(), -1)


def _rates(phase: PhaseSpec, old: State, new: State) -> Arrays:
    if phase.rates:
        rates = phase.rates(old.sound_steps)
    else:
        rate = wrapped.injected_rate(phase.state_in(new.opt_state))
        rates = {} if rate is None else {"learning_rate": rate}
    return {name: rate * old.learning_rate_scale for name, rate in rates.items()}


def _has_nan(array: jax.Array | None) -> jax.Array | bool:
    # Not infinity, which a running minimum or an attention mask may rightly hold.
    if array is None or not jnp.issubdtype(array.dtype, jnp.inexact):
        return False
    return jnp.isnan(array).any()
