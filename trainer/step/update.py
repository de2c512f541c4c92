"""What a sound step does to the state: each phase's optimizer, `after_update`, then the average."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshfit import trees
from meshfit.model.spec import Arrays, ModelSpec, strong
from meshfit.model.state import State
from meshfit.step import phases
from meshfit.step.objective import Objective
from meshfit.step.phases import PhaseSpec
from meshfit.step.wrapped import has_updated


class Changes(NamedTuple):
    """What phases have done, which is no phase of the state until the guard has let it through."""

    arrays: Arrays
    opt_states: dict[str, Any]
    # By phase, whether it moved the weights. None if it always does.
    updated: dict[str, jax.Array | None]

    def then(self, later: "Changes") -> "Changes":
        return Changes(
            self.arrays | later.arrays,
            self.opt_states | later.opt_states,
            self.updated | later.updated,
        )


def optimize(
    spec: ModelSpec, phase: PhaseSpec, state: State, arrays: Arrays, grads: Arrays, loss: jax.Array
) -> Changes:
    params, before = spec.nest(arrays, phase.trained), phase.state_in(state.opt_state)
    # For a complex weight, the way down is against the conjugate of what JAX gives.
    downhill = jax.tree.map(jnp.conj, spec.nest(grads, phase.trained))
    updates, after = phase.optimizer.update(
        downhill, before, params, loss, clock=state.step - state.skipped
    )
    return Changes(
        trees.named(optax.apply_updates(params, updates)),
        {phase.name: after},
        {phase.name: has_updated(before, after, params)},
    )


def commit(objective: Objective, state: State, changes: Changes) -> State:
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
        ema=trees.map_named(averaged, state.ema),
        ema_variables=trees.map_named(averaged, state.ema_variables)
        if decay
        else state.ema_variables,
    )
    return jax.tree.map(lambda x, old: strong(x, old.dtype), new, state)
