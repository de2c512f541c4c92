"""A model, a loss and an optimizer, before any device is in mind."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from meshfit.configs.errors import UsageError
from meshfit.model.blueprint import Arrays, Blueprint, strong
from meshfit.model.state import State
from meshfit.step import optimizers
from meshfit.step.objective import Methods


class Recipe:
    """What is learned: all that does not depend on the strategy. It holds no arrays."""

    def __init__(
        self,
        methods: Methods,
        blueprint: Blueprint,
        optimizer: Any,
        schedule: Callable[[Any], Any] | None,
        config: ConfigDict,
    ) -> None:
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise UsageError(
                f"make_optimizer returned a {type(optimizer).__name__}. Return an Optax "
                "transformation, such as optax.adam(1e-3)."
            )
        self.methods = methods
        self.blueprint = blueprint
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.schedule = schedule
        self.config = config
        self.shapes: State = jax.eval_shape(self.initial_state, {})
        optimizers.refuse_line_search(self.shapes.opt_state)

    def initial_state(self, weights: Arrays) -> State:
        blueprint = self.blueprint
        arrays = blueprint.initial_arrays() | weights
        trained = blueprint.nest(arrays, blueprint.trainable)
        average = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), trained)
        return State(
            step=jnp.zeros((), jnp.int32),
            params=blueprint.nest(arrays, blueprint.parameters),
            variables=blueprint.nest(arrays, blueprint.variables),
            opt_state=jax.tree.map(strong, self.optimizer.init(trained)),
            ema=average if self.config.ema_decay else None,
            skipped=jnp.zeros((), jnp.int32),
            halted=jnp.zeros((), bool),
        )
