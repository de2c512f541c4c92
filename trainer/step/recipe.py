"""A model, a loss and an optimizer, before any device is in mind."""

from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.model.blueprint import Arrays, Blueprint
from meshfit.model.state import State
from meshfit.step import phases, wrapped
from meshfit.step.objective import Methods


class Recipe:
    """What is learned: all that does not depend on the strategy. It holds no arrays."""

    def __init__(
        self, methods: Methods, blueprint: Blueprint, parts: list[phases.Part], config: ConfigDict
    ) -> None:
        self.methods = methods
        self.blueprint = blueprint
        self.parts = parts
        # The parameters that some phase trains.
        self.trained = list(dict.fromkeys(name for part in parts for name in part.trained))
        self.config = config
        self.shapes: State = jax.eval_shape(self.initial_state, {})

    def initial_state(self, weights: Arrays) -> State:
        blueprint = self.blueprint
        arrays = blueprint.initial_arrays() | weights
        states = {p.name: p.optimizer.init(blueprint.nest(arrays, p.trained)) for p in self.parts}

        def average(names: list[str], is_kept: bool) -> Any:
            if not (is_kept and names):
                return None
            return jax.tree.map(
                lambda x: x.astype(trees.wide(x.dtype)), blueprint.nest(arrays, names)
            )

        averages = bool(self.config.ema_decay)
        return State(
            step=jnp.zeros((), jnp.int32),
            params=blueprint.nest(arrays, blueprint.parameters),
            variables=blueprint.nest(arrays, blueprint.variables),
            opt_state=phases.joined(states),
            ema=average(blueprint.trainable, averages),
            ema_variables=average(
                blueprint.statistics, averages or wrapped.is_schedule_free(states)
            ),
            skipped=jnp.zeros((), jnp.int32),
            halted=jnp.zeros((), bool),
        )
