"""What a sound step does to the state: the optimizer, `after_update`, then the average."""

import dataclasses

import jax
import optax

from meshfit import trees
from meshfit.model.blueprint import Arrays, strong
from meshfit.model.state import State
from meshfit.step.objective import Objective


def update(
    objective: Objective,
    optimizer: optax.GradientTransformationExtraArgs,
    state: State,
    grads: Arrays,
    written: Arrays,
    loss: jax.Array,
) -> State:
    blueprint, decay = objective.blueprint, objective.config.ema_decay
    arrays = state.model_arrays() | written
    params = blueprint.nest(arrays, blueprint.trainable)
    grads = {name: grad.astype(arrays[name].dtype) for name, grad in grads.items()}
    updates, opt_state = optimizer.update(
        blueprint.nest(grads, blueprint.trainable), state.opt_state, params, value=loss
    )
    arrays |= trees.named(optax.apply_updates(params, updates))
    arrays |= objective.after_update(arrays, state.step)
    new = dataclasses.replace(
        state,
        params=blueprint.nest(arrays, blueprint.parameters),
        variables=blueprint.nest(arrays, blueprint.variables),
        opt_state=opt_state,
        ema=trees.map_named(lambda n, old: old + (1 - decay) * (arrays[n] - old), state.ema),
    )
    # Some optimizers promote their state, which would change the next step's signature.
    return jax.tree.map(lambda x, old: strong(x, old.dtype), new, state)
