"""A trainer's methods, a config and a strategy, put together as compiled functions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.model.blueprint import Arrays
from meshfit.model.site import Site
from meshfit.model.state import State
from meshfit.step import wrapped
from meshfit.step.forms import form_for
from meshfit.step.gradients import first_rows
from meshfit.step.keys import Purpose, random_key
from meshfit.step.layout import describe, lay_out
from meshfit.step.objective import Inputs, Objective, side_by_side
from meshfit.step.recipe import Recipe
from meshfit.step.reports import Report
from meshfit.step.rewrites import call_rewritten, rules_for
from meshfit.step.routes import Call, Route, example_in
from meshfit.step.step import Step, evaluation_stand_ins
from meshfit.strategies import Strategy
from meshfit.trees import Batch, Example, PyTree


class Program:
    """A recipe laid out by a strategy. Each function compiles when it is first called."""

    def __init__(
        self,
        recipe: Recipe,
        strategy: Strategy,
        config: ConfigDict,
        find_route: Callable[[Call], Route],
    ) -> None:
        self.recipe = recipe
        self.strategy = strategy
        self.config = config
        self.find_route = find_route
        self.blueprint = blueprint = recipe.blueprint
        # Shapes, dtypes and shardings, with no arrays behind them.
        self.layout = lay_out(recipe.shapes, blueprint, strategy, "optimizer" in config.offload)
        self.shardings = jax.tree.map(lambda x: x.sharding, self.layout)
        self.gradient_shardings = {
            name: strategy.sharding(describe(blueprint, name, "gradient"))
            for name in recipe.trained
        }
        self.site = Site.of(strategy)
        self._compiled: dict[Any, Any] = {}

    # Routes.

    def _call(self, method: str, example: Example, rows: int, count: int, slots: int) -> Call:
        """For `rows` rows in `count` microbatches, on devices that have room for `slots` rows."""
        is_mapped = self.strategy.axis_name and rows == slots
        return dataclasses.replace(
            Call.of("loss" if method == "train" else method, method == "train", example, rows),
            microbatches=count,
            mapped_over=self.strategy.shards if is_mapped else 0,
            is_pipeline=self.site.width("stages") > 1,
        )

    def training_route(self, example: Example) -> Route:
        rows, count = self.config.batch_size, self.config.microbatches
        slots = rows + -rows % (count * self.strategy.shards)
        return self.find_route(self._call("train", example, rows, count, slots))

    def _placed(self, route: Route) -> tuple[Objective, Strategy]:
        strategy = self.strategy if route.is_mapped else self.strategy.unmapped
        site = Site.of(strategy)
        is_sharded = not all(s.is_fully_replicated for s in jax.tree.leaves(self.shardings.params))
        pins_rows = is_sharded or bool(site.axis("sequence"))
        methods = self.recipe.methods
        return Objective(methods, self.blueprint, self.config, site, pins_rows, route.cut), strategy

    # Training.

    def step(self, example: Example) -> Step:
        """The pure step, for examples of this shape."""
        route, form = self.training_route(example), form_for(self.strategy.devices[0].platform)
        return Step(*self._placed(route), route, self.recipe.parts, self.gradient_shardings, form)

    def trainer(self, block: Batch) -> Any:
        """The compiled `function(state, block, span)` that takes steps on blocks of this shape."""
        key = "train", *_signature(block)
        if key not in self._compiled:
            step = self.step(example_in(block))
            self._compiled[key] = step.strategy.compile(_looped(step), self.shardings, donate=True)
        return self._compiled[key]

    # Evaluation and prediction.

    def reader(self, method: str, block: Batch, rows: Sequence[int]) -> Any:
        """The compiled `function(state, block, index)` that gives "loss" or "outputs" for a block's
        `rows`. Its other rows are padding."""
        key = method, rows, *_signature(block)
        if key not in self._compiled:
            self._compiled[key] = self._compile_reader(method, block, rows)
        return self._compiled[key]

    def _compile_reader(self, method: str, block: Batch, rows: Sequence[int]) -> Any:
        config, (shards, _, each) = self.config, jax.tree.leaves(block)[0].shape[:3]
        # As many microbatches as keep each within the rows that training has shown to fit.
        count = -(-len(rows) // -(-config.batch_size // config.microbatches))
        count = config.microbatches if self.site.axis("stages") else count
        route = self.find_route(
            self._call(method, example_in(block), len(rows), count, shards * each)
        )
        objective, strategy = self._placed(route)

        def read(state: State, block: Batch, index: jax.Array) -> tuple[None, PyTree]:
            given = state, block, index
            return None, call_rewritten(lambda x: results(*x), given, rules_for(objective.site))

        def results(state: State, block: Batch, index: jax.Array) -> PyTree:
            batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 3), block)
            if rows[-1] >= len(rows):  # Hosts that read streams of their own leave gaps.
                batch = jax.tree.map(lambda x: objective.site.pin_rows(x[np.array(rows)]), batch)
            batch = first_rows(batch, len(rows), objective.site)
            key = random_key(config.seed, Purpose.EVALUATE, index)
            if self.strategy.axis_name and len(rows) < shards * each:
                key = jax.random.fold_in(key, 0)  # A short batch draws as the first device would.
            arrays = state.model_arrays() | evaluation_stand_ins(state)
            inputs = Inputs(batch, state.step, key, training=False)
            if method == "outputs":
                return jax.tree.map(strategy.gather, objective.outputs(arrays, inputs))
            tally = side_by_side([phase.loss(arrays, inputs)[0] for phase in objective.phases()])
            return (
                strategy.sum(tally.totals),
                jax.tree.map(strategy.gather, tally.collected),
            )

        read.__name__ = "predict" if method == "outputs" else "evaluate"
        return strategy.compile(read, self.shardings, donate=False)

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
            return arrays | evaluation_stand_ins(state)
        is_schedule_free = wrapped.is_schedule_free(state.opt_state)
        return arrays | (self._schedule_free(state) if is_schedule_free else {})

    @functools.cached_property
    def _schedule_free(self) -> Callable[[State], Arrays]:
        return jax.jit(evaluation_stand_ins)

    def model(self, state: State) -> nnx.Module:
        return self.blueprint.build(self.evaluation_arrays(state) | self._keys(), training=False)

    @functools.cached_property
    def _keys(self) -> Callable[[], Arrays]:
        blueprint, seed = self.blueprint, self.config.seed
        return jax.jit(
            lambda: blueprint.random_state(random_key(seed, Purpose.EVALUATE, 0)),
            out_shardings=self.strategy.replicated,
        )


def _signature(block: Batch) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(block)
    return structure, *((x.shape, x.dtype) for x in leaves)


def _looped(step: Step) -> Callable[..., tuple[State, Report]]:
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
            return state, jax.tree.map(lambda x: x[None], report)
        traced_once = jax.jit(step.__call__)
        report = traced_once.eval_shape(state, first)[1]

        def body(index: jax.Array, carry: tuple[State, Report]) -> tuple[State, Report]:
            state, report = traced_once(carry[0], jax.tree.map(lambda x: x[:, index], block))
            return state, jax.tree.map(lambda each, x: each.at[index].set(x), carry[1], report)

        def masked(index: jax.Array, carry: tuple[State, Report]) -> tuple[State, Report]:
            # A halted step changes nothing, so those outside the span are halted for their turn.
            is_due, halted = (span[0] <= index) & (index < span[1]), carry[0].halted
            state = dataclasses.replace(carry[0], halted=halted | ~is_due)
            state, reports = body(index, (state, carry[1]))
            halted = jnp.where(is_due, state.halted, halted)
            return dataclasses.replace(state, halted=halted), reports

        start = state, jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), report)
        if step.form.counts_steps:
            return jax.lax.fori_loop(span[0], span[1], body, start)
        return jax.lax.fori_loop(0, length, masked, start)

    return train_step
