"""A trainer's methods, a config and a strategy, put together as compiled functions."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.model.site import Site
from meshfit.model.spec import Arrays, ModelSpec
from meshfit.model.state import State
from meshfit.step import half_precision, spikes, wrapped
from meshfit.step.compiled import CompiledFunctions, digest
from meshfit.step.forms import form_for
from meshfit.step.gradients import first_rows
from meshfit.step.layout import describe, gathered_for_stages, lay_out
from meshfit.step.objective import Inputs, Methods, Objective, side_by_side
from meshfit.step.phases import PhaseSpec, joined
from meshfit.step.random_keys import Purpose, random_key
from meshfit.step.reports import Report
from meshfit.step.rewrites import call_rewritten, rules_for
from meshfit.step.routes import Call, Route, example_in
from meshfit.step.step import Step, evaluation_stand_ins
from meshfit.step.update import widened_names
from meshfit.strategies import Strategy
from meshfit.trees import Batch, Example, PyTree


class Program:
    """A model, its losses and its optimizers on some devices, as compiled functions.

    Attributes:
        trained: The paths of the parameters that some phase trains.
        shapes: The state's shapes and dtypes. They are the same under every strategy.
    """

    def __init__(
        self,
        methods: Methods,
        spec: ModelSpec,
        phases: list[PhaseSpec],
        find_route: Callable[[Call], Route],
        strategy: Strategy,
        config: ConfigDict,
    ) -> None:
        self.methods, self.spec, self.phases, self.find_route = methods, spec, phases, find_route
        self.strategy, self.config = strategy, config
        self.trained = list(dict.fromkeys(name for phase in phases for name in phase.trained))
        self.shapes: State = jax.eval_shape(self._initial_state, {})

    def on(
        self, strategy: Strategy, config: ConfigDict, earlier: CompiledFunctions | None = None
    ) -> "Program":
        """The same program under another strategy, with a config that differs only in how it runs.

        It reuses the functions in `earlier` that it would compile again.
        """
        placed = copy.copy(self)
        placed._place(strategy, config, earlier or CompiledFunctions())
        return placed

    def _place(self, strategy: Strategy, config: ConfigDict, earlier: CompiledFunctions) -> None:
        self.strategy, self.config, self._earlier = strategy, config, earlier
        # The state's shapes, dtypes and shardings, with no arrays behind them.
        self.layout = lay_out(self.shapes, self.spec, strategy, "optimizer" in config.offload)
        self.shardings = jax.tree.map(lambda x: x.sharding, self.layout)
        self.gradient_shardings = {
            name: strategy.sharding(describe(self.spec, name, "gradient")) for name in self.trained
        }
        self.site = Site.of(strategy)
        self.gathered = gathered_for_stages(
            self.layout, self.spec, self.site, config.strategy.memory
        )
        self._functions: dict[Hashable, Any] = {}

    def _function(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """The compiled function for a purpose, which `make` gives if there is none yet."""
        if key not in self._functions:
            strategy = self.strategy
            setting = type(strategy), strategy.mesh, repr(strategy.compiler_options())
            self._functions[key] = self._earlier.reusing((*key, *setting), make())
        return self._functions[key]

    # Routes.

    def _call(self, method: str, example: Example, rows: int, count: int, slots: int) -> Call:
        """For `rows` rows in `count` microbatches, on devices that have room for `slots` rows."""
        is_mapped = self.strategy.axis_name and rows == slots
        return dataclasses.replace(
            Call.of("loss" if method == "train" else method, method == "train", example, rows),
            microbatches=count,
            mapped_over=self.strategy.shards if is_mapped else 0,
            is_pipeline=bool(self.site.axes.stages),
        )

    def training_route(self, example: Example) -> Route:
        rows, count = self.config.batch_size, self.config.microbatches
        slots = rows + -rows % (count * self.strategy.shards)
        return self.find_route(self._call("train", example, rows, count, slots))

    def _placed(self, route: Route) -> tuple[Objective, Strategy]:
        strategy = self.strategy if route.is_mapped else self.strategy.unmapped
        site = Site.of(strategy).spread_over_stages(route.rows)
        is_sharded = not all(s.is_fully_replicated for s in jax.tree.leaves(self.shardings.params))
        pins_rows = is_sharded or bool(site.axes.sequence)
        given = self.methods, self.spec, self.config, site, pins_rows, route.cut, self.gathered
        return Objective(*given), strategy

    # Training.

    def step(self, example: Example) -> Step:
        """The pure step, for examples of this shape."""
        route, form = self.training_route(example), form_for(self.strategy.devices[0].platform)
        return Step(*self._placed(route), route, self.phases, self.gradient_shardings, form)

    def compile_steps(self, example: Example) -> Any:
        """The jitted `function(state, block, span)` that `train` calls."""
        step = self.step(example)
        return step.strategy.compile(_looped(step), self.shardings, donate=True)

    def train(self, state: State, block: Batch, span: jax.Array | None) -> tuple[State, Report]:
        """Takes the steps `span` of a block, or its only one. The state is donated."""
        key = "train", span is None, *_signature(block)
        return self._function(key, lambda: self.compile_steps(example_in(block)))(
            state, block, span
        )

    # Evaluation and prediction.

    def read(
        self, method: str, state: State, block: Batch, rows: Sequence[int], index: int
    ) -> PyTree:
        """The "loss" or "outputs" of a block's `rows`; its other rows are padding. `index` numbers
        the batch, for its random key."""
        key = method, rows, *_signature(block)
        function = self._function(key, lambda: self._compile_reader(method, block, rows))
        return function(state, block, self.replicate(np.int32(index)))[1]

    def _compile_reader(self, method: str, block: Batch, rows: Sequence[int]) -> Any:
        config, (shards, _, each) = self.config, jax.tree.leaves(block)[0].shape[:3]
        # As many microbatches as keep each within the rows that training has shown to fit.
        count = -(-len(rows) // -(-config.batch_size // config.microbatches))
        count = config.microbatches if self.site.axes.stages else count
        route = self.find_route(
            self._call(method, example_in(block), len(rows), count, shards * each)
        )
        objective, strategy = self._placed(route)

        def read(state: State, block: Batch, index: jax.Array) -> tuple[None, PyTree]:
            given = state, block, index
            rules = rules_for(objective.site, rows=len(rows))
            return None, call_rewritten(lambda x: results(*x), given, rules)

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

    # The state.

    def _initial_state(self, weights: Arrays) -> State:
        spec = self.spec
        arrays = spec.initial_arrays() | weights
        states, remainders = dict[str, PyTree](), Arrays()
        for phase in self.phases:
            wide = {name: arrays[name].astype(jnp.float32) for name in widened_names(spec, phase)}
            states[phase.name] = phase.optimizer.init(spec.nest(arrays | wide, phase.trained))
            remainders |= {
                n: jnp.zeros_like(x, half_precision.REMAINDER_DTYPE) for n, x in wide.items()
            }

        def average(names: list[str], is_kept: bool) -> PyTree:
            if not (is_kept and names):
                return None
            return jax.tree.map(lambda x: x.astype(trees.wide(x.dtype)), spec.nest(arrays, names))

        averages = bool(self.config.ema_decay)
        return State(
            step=jnp.zeros((), jnp.int32),
            params=spec.nest(arrays, spec.parameters),
            variables=spec.nest(arrays, spec.variables),
            opt_state=joined(states),
            ema=average(spec.trainable, averages),
            ema_variables=average(spec.statistics, averages or wrapped.is_schedule_free(states)),
            skipped=jnp.zeros((), jnp.int32),
            halted=jnp.zeros((), bool),
            learning_rate_scale=jnp.ones((), jnp.float32),
            loss_scale=jnp.full((), half_precision.FIRST_LOSS_SCALE, jnp.float32),
            overflows=jnp.zeros((), jnp.int32),
            spikes=jnp.zeros((), jnp.int32),
            remainders=spec.nest(remainders, remainders) or None,
            spike_history=spikes.no_history(self.phases) if self.config.skip_spikes else None,
        )

    def _creator(self) -> Any:
        return jax.jit(self._initial_state, out_shardings=self.shardings, donate_argnums=0)

    def create(self, weights: Mapping[str, jax.Array]) -> State:
        """A new state, each device making only its own share. `weights` are used up."""
        return jax.block_until_ready(self._creator()(dict(weights)))

    def initial_digest(self) -> bytes | None:
        """Equal for programs that create the same state."""
        return digest(self._creator().lower({}))

    def replicate(self, value: ArrayLike) -> jax.Array:
        """A host value on every device, by way of none."""
        value = np.asarray(value)
        return trees.from_host(value.shape, self.strategy.replicated, lambda _: value)

    def evaluation_arrays(self, state: State) -> Arrays:
        """The model's arrays as evaluation sees them. They share the state's memory if they can."""
        arrays = state.model_arrays()
        if state.ema is not None:
            return arrays | evaluation_stand_ins(state)
        if not wrapped.is_schedule_free(state.opt_state):
            return arrays
        return arrays | _evaluation_stand_ins(state)

    def model(self, state: State) -> nnx.Module:
        """The model as evaluation sees it."""
        keys = self._functions.get("keys")
        if keys is None:
            spec, seed = self.spec, self.config.seed
            make = jax.jit(
                lambda: (None, spec.random_state(random_key(seed, Purpose.EVALUATE, 0))),
                out_shardings=self.strategy.replicated,
            )
            keys = self._functions["keys"] = self._function(("keys",), lambda: make)()[1]
        return self.spec.build(self.evaluation_arrays(state) | keys, training=False)


_evaluation_stand_ins = jax.jit(evaluation_stand_ins)


def _signature(block: Batch) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(block)
    return structure, *((x.shape, x.dtype) for x in leaves)


def _looped(step: Step) -> Callable[..., tuple[State, Report]]:
    def train_step(state: State, block: Batch, span: jax.Array | None) -> tuple[State, Report]:
        """Takes the steps `span[0]` to `span[1]` of a block with axes (shard, step, row, ...).

        The span is data, so hooks can cut a block anywhere without a new compile.
        """
        return step.objective.methods.run(lambda: take(state, block, span))

    def take(state: State, block: Batch, span: jax.Array | None) -> tuple[State, Report]:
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
