"""What a sound step does to the state: each phase's optimizer, `after_update`, then the average."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshfit import trees
from meshfit.model.spec import Arrays, ModelSpec, strong
from meshfit.model.state import State
from meshfit.step import array_norms, half_precision, phases
from meshfit.step.objective import Objective
from meshfit.step.phases import PhaseSpec
from meshfit.step.wrapped import has_updated
from meshfit.trees import PyTree


class Changes(NamedTuple):
    """What phases have done, which is no part of the state until the guard has let it through."""

    arrays: Arrays
    remainders: Arrays
    opt_states: dict[str, PyTree]
    # By phase, whether it moved the weights. None if it always does.
    updated: dict[str, jax.Array | None]
    norms: dict[str, Arrays]  # By phase, those of its updates, under `log_norms`.

    @classmethod
    def of(cls, arrays: Arrays) -> "Changes":
        return cls(arrays, {}, {}, {}, {})

    def then(self, later: "Changes") -> "Changes":
        return Changes(
            self.arrays | later.arrays,
            self.remainders | later.remainders,
            self.opt_states | later.opt_states,
            self.updated | later.updated,
            self.norms | later.norms,
        )


def widened_names(spec: ModelSpec, phase: PhaseSpec) -> list[str]:
    """The 16-bit parameters that a phase's optimizer sees in float32."""
    halves = (name for name in phase.trained if half_precision.is_half(spec.slots[name].dtype))
    return list(halves) if phase.is_configured else []


def optimize(
    spec: ModelSpec,
    phase: PhaseSpec,
    state: State,
    done: Changes,
    grads: Arrays,
    loss: jax.Array,
    again: Callable[[Arrays], tuple[jax.Array, Arrays]],
    logs_norms: bool,
) -> Changes:
    """One phase's update, after those `done`. `again` gives `loss` and `grads` elsewhere."""
    arrays, before = state.model_arrays() | done.arrays, phase.state_in(state.opt_state)
    remainders, halves = trees.named(state.remainders) | done.remainders, widened_names(spec, phase)
    exact = {name: half_precision.widened(arrays[name], remainders[name]) for name in halves}
    params = spec.nest(arrays | exact, phase.trained)

    def loss_and_grads(at: PyTree) -> tuple[jax.Array, PyTree]:
        loss, grads = again(
            arrays | {n: x.astype(arrays[n].dtype) for n, x in trees.named(at).items()}
        )
        return loss, spec.nest(grads, phase.trained)

    updates, after = phase.optimizer.update(
        spec.nest(grads, phase.trained),
        before,
        params,
        loss,
        loss_and_grads,
        clock=state.sound_steps,
        scale=state.learning_rate_scale,
    )
    moved, left = trees.named(optax.apply_updates(params, updates)), {}
    for name in halves:
        moved[name], left[name] = half_precision.narrowed(moved[name], arrays[name].dtype)
    updated = has_updated(before, after, params)
    norms = {phase.name: array_norms.by_layer(spec, trees.named(updates))} if logs_norms else {}
    return Changes(moved, left, {phase.name: after}, {phase.name: updated}, norms)


def commit(objective: Objective, state: State, changes: Changes) -> State:
    """The state with the phases' changes, then those of `after_update`, and the new averages."""
    spec, decay = objective.spec, objective.config.ema_decay
    arrays = state.model_arrays() | changes.arrays
    flags = [flag for flag in changes.updated.values() if flag is not None]
    is_update = jnp.stack(flags).any() if len(flags) == len(changes.updated) else None

    def if_update(new: jax.Array, old: jax.Array) -> jax.Array:
        return new if is_update is None else jax.lax.select(is_update, new, old)

    def averaged(name: str, old: jax.Array) -> jax.Array:
        new = arrays[name].astype(old.dtype)
        # A running minimum may start at infinity, from where no average comes back.
        return if_update(jnp.where(jnp.isfinite(old), old + (1 - decay) * (new - old), new), old)

    written = objective.after_update(arrays, state.step)
    arrays |= {name: if_update(new, arrays[name]) for name, new in written.items()}
    new = dataclasses.replace(
        state,
        params=spec.nest(arrays, spec.parameters),
        variables=spec.nest(arrays, spec.variables),
        opt_state=phases.joined(changes.opt_states),
        remainders=trees.map_named(changes.remainders.get, state.remainders),
        ema=trees.map_named(averaged, state.ema),
        ema_variables=trees.map_named(averaged, state.ema_variables)
        if decay
        else state.ema_variables,
    )
    return jax.tree.map(lambda x, old: strong(x, old.dtype), new, state)
