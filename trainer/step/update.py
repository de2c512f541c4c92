"""What a sound step does to the state: the optimizer, `after_update`, then the average."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from meshfit import trees
from meshfit.model.blueprint import Arrays, strong
from meshfit.model.state import State
from meshfit.step.objective import Objective
from meshfit.step.wrapped import Optimizer, has_updated


def update(
    objective: Objective,
    optimizer: Optimizer,
    state: State,
    grads: Arrays,
    written: Arrays,
    loss: jax.Array,
) -> State:
    blueprint, decay = objective.blueprint, objective.config.ema_decay
    arrays = state.model_arrays() | written
    params = blueprint.nest(arrays, blueprint.trainable)
    # For a complex weight, the way down is against the conjugate of what JAX gives.
    downhill = jax.tree.map(jnp.conj, blueprint.nest(grads, blueprint.trainable))
    updates, opt_state = optimizer.update(downhill, state.opt_state, params, loss)
    arrays |= trees.named(optax.apply_updates(params, updates))
    is_update = has_updated(state.opt_state, opt_state, params)

    def if_update(new: jax.Array, old: jax.Array) -> jax.Array:
        return new if is_update is None else jax.lax.select(is_update, new, old)

    def averaged(name: str, old: jax.Array) -> jax.Array:
        new = arrays[name].astype(old.dtype)
        # A running minimum may start at infinity, from where no average comes back.
        return if_update(jnp.where(jnp.isfinite(old), old + (1 - decay) * (new - old), new), old)

    changes = objective.after_update(arrays, state.step)
    arrays |= {name: if_update(new, arrays[name]) for name, new in changes.items()}
    new = dataclasses.replace(
        state,
        params=blueprint.nest(arrays, blueprint.parameters),
        variables=blueprint.nest(arrays, blueprint.variables),
        opt_state=opt_state,
        ema=trees.map_named(averaged, state.ema),
        ema_variables=trees.map_named(averaged, state.ema_variables),
    )
    return jax.tree.map(lambda x, old: strong(x, old.dtype), new, state)
