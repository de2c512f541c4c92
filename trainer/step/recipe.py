"""A model, a loss and an optimizer, before any device is in mind."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.model.blueprint import Arrays, Blueprint
from meshfit.model.state import State
from meshfit.step.objective import Methods
from meshfit.step.wrapped import Optimizer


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
        self.methods = methods
        self.blueprint = blueprint
        shapes = {n: jax.ShapeDtypeStruct(s.shape, s.dtype) for n, s in blueprint.slots.items()}
        self.optimizer = Optimizer(optimizer, blueprint.nest(shapes, blueprint.trainable))
        self.schedule = schedule
        self.config = config
        self.shapes: State = jax.eval_shape(self.initial_state, {})

    def initial_state(self, weights: Arrays) -> State:
        blueprint = self.blueprint
        arrays = blueprint.initial_arrays() | weights
        trained = blueprint.nest(arrays, blueprint.trainable)

        def average(names: list[str]) -> Any:
            if not (self.config.ema_decay and names):
                return None
            return jax.tree.map(
                lambda x: x.astype(trees.wide(x.dtype)), blueprint.nest(arrays, names)
            )

        return State(
            step=jnp.zeros((), jnp.int32),
            params=blueprint.nest(arrays, blueprint.parameters),
            variables=blueprint.nest(arrays, blueprint.variables),
            opt_state=self.optimizer.init(trained),
            ema=average(blueprint.trainable),
            ema_variables=average(blueprint.statistics),
            skipped=jnp.zeros((), jnp.int32),
            halted=jnp.zeros((), bool),
        )
