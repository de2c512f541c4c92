"""A trainer's methods, a config and a strategy, put together as compiled functions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.errors import UsageError
from meshfit.metrics.totals import Totals
from meshfit.model.blueprint import Arrays, Blueprint
from meshfit.model.state import State
from meshfit.model.view import view_of
from meshfit.step import wrapped
from meshfit.step.forms import form_for
from meshfit.step.keys import Purpose, random_key
from meshfit.step.layout import describe, lay_out
from meshfit.step.microbatches import Microbatches, interleave
from meshfit.step.objective import Inputs, Objective
from meshfit.step.recipe import Recipe
from meshfit.step.reports import Report
from meshfit.step.step import Step
from meshfit.strategies import Strategy


class Program:
    """A recipe laid out by a strategy. Functions compile on their first call."""

    def __init__(self, recipe: Recipe, strategy: Strategy, config: ConfigDict) -> None:
        self.recipe = recipe
        self.strategy = strategy
        self.config = config
        self.blueprint = blueprint = recipe.blueprint
        # Shapes, dtypes and shardings, with no arrays behind them.
        self.layout = lay_out(recipe.shapes, blueprint, strategy, "optimizer" in config.offload)
        self.shardings = jax.tree.map(lambda x: x.sharding, self.layout)
        gradients = {
            name: strategy.sharding(describe(blueprint, name, "gradient"))
            for name in recipe.trained
        }
        view = view_of(strategy)
        _check_statistics(blueprint, config)
        sharded = any(not s.is_fully_replicated for s in jax.tree.leaves(self.shardings.params))
        pins = sharded or bool(view.site.axis("sequence"))
        self.objective = Objective(recipe.methods, blueprint, config, view, pins)
        form = form_for(strategy.devices[0].platform)
        self.step = Step(self.objective, recipe.parts, gradients, form)
        self.train = strategy.compile(_trainer(self.step), self.shardings, donate=True)
        self.evaluate = self._reader(_evaluate)
        self.predict = self._reader(_predict)

    def _reader(self, function: Callable[..., Any]) -> Any:
        """Takes a microbatch's worth of rows, or a whole batch if the user's code gathers."""
        objective, config = self.objective, self.config
        shards = self.strategy.shards
        one_part = -(-config.batch_size // (shards * config.microbatches))

        def read(state: State, block: Any, index: jax.Array) -> tuple[None, Any]:
            batch, mask = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), block)
            key = random_key(config.seed, Purpose.EVALUATE, index)
            arrays = state.model_arrays() | _stand_ins(state)
            inputs = Inputs(batch, mask, state.step, key, training=False)
            in_parts = objective.passes > 1 and block[1].shape[2] > one_part
            return None, function(objective, arrays, inputs, in_parts)

        read.__name__ = function.__name__.lstrip("_")
        return self.strategy.compile(read, self.shardings, donate=False)

    def create(self, weights: Mapping[str, jax.Array]) -> State:
        """A new state, each device making only its own share. `weights` are used up."""
        create = jax.jit(self.recipe.initial_state, out_shardings=self.shardings, donate_argnums=0)
        return jax.block_until_ready(create(dict(weights)))

    def replicate(self, value: Any) -> jax.Array:
        """A host value on every device, by way of none."""
        value = np.asarray(value)
        return trees.from_host(value.shape, self.strategy.replicated, lambda _: value)

    def evaluation_arrays(self, state: State) -> Arrays:
        """The model's arrays as evaluation sees them. They share the state's memory if they can."""
        arrays = state.model_arrays()
        if state.ema is not None:
            return arrays | _stand_ins(state)
        is_schedule_free = wrapped.is_schedule_free(state.opt_state)
        return arrays | (self._schedule_free(state) if is_schedule_free else {})

    @functools.cached_property
    def _schedule_free(self) -> Callable[[State], Arrays]:
        return jax.jit(_stand_ins)

    def model(self, state: State) -> nnx.Module:
        return self.blueprint.build(self.evaluation_arrays(state) | self._keys(), training=False)

    @functools.cached_property
    def _keys(self) -> Callable[[], Arrays]:
        blueprint, seed = self.blueprint, self.config.seed
        return jax.jit(
            lambda: blueprint.random_state(random_key(seed, Purpose.EVALUATE, 0)),
            out_shardings=self.strategy.replicated,
        )


def _check_statistics(blueprint: Blueprint, config: ConfigDict) -> None:
    stages, count = config.strategy.stages, config.microbatches
    if stages > 1 and count > 1 and (names := blueprint.statistics_outside_stacks):
        raise UsageError(
            f"With strategy.stages={stages}, only a Stack is run in microbatches, so {names[0]} "
            f"would be of the whole batch, not of one of the {count}. Use LayerNorm or GroupNorm "
            "outside the Stack, or set strategy.stages=1."
        )


def _stand_ins(state: State) -> Arrays:
    """The arrays that replace the live ones in evaluation: an average, or the optimizer's own."""
    if state.ema is None:
        return wrapped.evaluation_params(trees.fetched(state.opt_state), trees.named(state.params))
    live, averages = state.model_arrays(), trees.named(state.ema) | trees.named(state.ema_variables)
    return {name: x.astype(live[name].dtype) for name, x in averages.items()}


def _trainer(step: Step) -> Callable[..., tuple[State, Report]]:
    def train_step(state: State, block: Any, span: jax.Array | None) -> tuple[State, Report]:
        """Takes the steps `span[0]` to `span[1]` of a block with axes (shard, step, row, ...).

        The span is data, so hooks can cut a block anywhere without a new compile.
        """
        return step.objective.methods.run(lambda: take(state, block, span))

    def take(state: State, block: Any, span: jax.Array | None) -> tuple[State, Report]:
        length = jax.tree.leaves(block)[0].shape[1]
        first = jax.tree.map(lambda x: x[:, 0], block)
        if span is None:
            state, report = step(state, first)
            return state, Report(report.values[None], report.columns)
        traced_once = jax.jit(step.__call__)
        report = traced_once.eval_shape(state, first)[1]

        def body(index: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, report = traced_once(carry[0], jax.tree.map(lambda x: x[:, index], block))
            return state, carry[1].at[index].set(report.values)

        def masked(index: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            # A halted step changes nothing, so those outside the span are halted for their turn.
            is_due, halted = (span[0] <= index) & (index < span[1]), carry[0].halted
            state = dataclasses.replace(carry[0], halted=halted | ~is_due)
            state, reports = body(index, (state, carry[1]))
            halted = jnp.where(is_due, state.halted, halted)
            return dataclasses.replace(state, halted=halted), reports

        start = state, jnp.zeros((length, *report.values.shape), report.values.dtype)
        if step.form.counts_steps:
            state, reports = jax.lax.fori_loop(span[0], span[1], body, start)
        else:
            state, reports = jax.lax.fori_loop(0, length, masked, start)
        return state, Report(reports, report.columns)

    return train_step


def _evaluate(objective: Objective, arrays: Arrays, inputs: Inputs, in_parts: bool) -> Totals:
    if not in_parts:
        return objective.view.sum(objective.loss(arrays, inputs)[0].totals)
    each = Microbatches(objective, objective.loss, inputs).results(arrays).totals
    return objective.view.sum(jax.tree.map(lambda x: x.sum(0), each))


def _predict(objective: Objective, arrays: Arrays, inputs: Inputs, in_parts: bool) -> Any:
    if in_parts:
        parts = Microbatches(objective, lambda *given: (objective.outputs(*given), {}), inputs)
        outputs = jax.tree.map(interleave, parts.results(arrays))
    else:
        outputs = objective.outputs(arrays, inputs)
    return jax.tree.map(objective.view.gather, (outputs, inputs.mask))
