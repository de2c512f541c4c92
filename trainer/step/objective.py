"""Runs the user's traced methods on the model, as pure functions of its arrays."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from ml_collections import ConfigDict

from meshfit.errors import UsageError
from meshfit.metrics.mean import per_row
from meshfit.metrics.totals import RESERVED, Tally, Totals, total_up
from meshfit.model import constraints
from meshfit.model import site as sites
from meshfit.model.context import Context
from meshfit.model.interception import intercepted
from meshfit.model.policy import Cutter, Findings, Observer, Policy
from meshfit.model.routing import IMBALANCE, Imbalance, routings
from meshfit.model.site import Site
from meshfit.model.spec import Arrays, ModelSpec
from meshfit.step.phases import ONLY, prefixed
from meshfit.step.random_keys import Purpose, random_key
from meshfit.step.routes import Cut
from meshfit.trees import Batch, PyTree


class Methods(Protocol):
    """The traced methods of a `Trainer`."""

    def loss(self, model: Any, batch: Batch, ctx: Context) -> Any: ...
    def make_phases(self) -> Any: ...
    def outputs(self, model: Any, batch: Batch, ctx: Context) -> PyTree: ...
    def after_update(self, model: Any, ctx: Context) -> None: ...

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls anything else that may reach the user's code."""


class Inputs(NamedTuple):
    """What one call of `loss` or `outputs` works on."""

    batch: Batch
    step: jax.Array
    key: jax.Array
    training: bool

    @property
    def rows(self) -> int:
        return len(jax.tree.leaves(self.batch)[0])


@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's `loss`, `outputs` and `after_update`, for one place and one way to cut a batch."""

    methods: Methods
    spec: ModelSpec
    config: ConfigDict
    site: Site
    # Whether weights or positions are split, and the compiler needs telling where activations are.
    pins_rows: bool = False
    cut: Cut | None = None
    # The layouts of the weights that are all-gathered once, before a pipeline's first tick.
    gathered: Mapping[str, NamedSharding] = dataclasses.field(default_factory=dict)
    # The phase whose loss it runs.
    phase: str = ONLY
    # If given, it gains what each call of the user's code did, with every module intercepted.
    record: list[Findings] | None = None
    observer: Observer | None = None

    def phases(self) -> list["Objective"]:
        """Itself, for each phase."""
        return [dataclasses.replace(self, phase=n) for n in self.methods.make_phases() or [ONLY]]

    def loss(self, arrays: Arrays, inputs: Inputs) -> tuple[Tally, Arrays]:
        """The totals of the rows that it is given, and the arrays that the loss assigned."""
        if self.phase != ONLY:
            own = jax.random.fold_in(inputs.key, zlib.crc32(self.phase.encode()) >> 1)
            inputs = inputs._replace(key=own)
        return self._call(self._tally, arrays, inputs)

    def _tally(self, model: nnx.Module, batch: Batch, ctx: Context, rows: int) -> Tally:
        methods = self.methods
        if self.phase == ONLY:
            result = methods.loss(model, batch, ctx)
        else:
            result = methods.run(lambda: methods.make_phases()[self.phase].loss(model, batch, ctx))
        metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if self.spec.has_experts and (records := routings(model, rows)):
            metrics.setdefault(IMBALANCE, Imbalance(records))
        return total_up(metrics, rows, functools.partial(prefixed, self.phase))

    def outputs(self, arrays: Arrays, inputs: Inputs) -> PyTree:
        def checked(model: nnx.Module, batch: Batch, ctx: Context, rows: int) -> PyTree:
            result = self.methods.outputs(model, batch, ctx)
            try:
                return jax.tree.map(lambda x: per_row(x, rows), result)
            except UsageError as error:
                raise UsageError(f"An array from outputs() {error}") from None

        return self._call(checked, arrays, inputs)[0]

    def after_update(self, arrays: Arrays, step: jax.Array) -> Arrays:
        key = random_key(self.config.seed, Purpose.UPDATE, step)
        model, before, own_key = self._build(arrays, key, training=True)
        self.methods.after_update(model, Context(True, step, own_key))
        return self.spec.changes(model, before)

    def _build(
        self, arrays: Arrays, key: jax.Array, training: bool
    ) -> tuple[nnx.Module, Arrays, jax.Array]:
        model_key, own_key = jax.random.split(key)
        arrays = arrays | self.spec.random_state(model_key)
        return self.spec.build(arrays, training), arrays, own_key

    def _call(
        self, method: Callable[..., Any], arrays: Arrays, inputs: Inputs
    ) -> tuple[Any, Arrays]:
        """The result of `method(model, batch, ctx, rows)`, and the arrays that it assigned."""
        key, rows, config = inputs.key, inputs.rows, self.config
        arrays = arrays | {
            name: jax.lax.with_sharding_constraint(arrays[name], x)
            for name, x in self.gathered.items()
        }
        if self.site.axis_name:  # Each device draws for its own rows.
            key = jax.random.fold_in(key, jax.lax.axis_index(self.site.axis_name))

        def run(batch: Batch, cutter: Cutter | None, widen: bool = False) -> tuple[Any, Arrays]:
            model, before, own_key = self._build(arrays, key, inputs.training)
            ctx = Context(inputs.training, inputs.step, own_key, rows)
            policy = Policy(
                half=None if config.precision == "float32" else jnp.dtype(config.precision),
                widen_layers=widen,
                remat=frozenset(map(class_name, config.remat) if inputs.training else ()),
                keeps_matmuls=config.remat_policy == "matmuls",
                offloads="activations" in config.offload,
                rows=rows,
                pins_rows=self.pins_rows,
                lists_calls=self.record is not None,
                cutter=cutter,
                observer=self.observer,
            )
            try:
                with (
                    intercepted(model, policy),
                    constraints.translated(self.site, config.strategy.rules),
                    policy.applied(),
                    sites.current(self.site),
                ):
                    # A copy of the containers, since `loss` may well pop from its batch.
                    result = method(model, jax.tree.map(lambda x: x, batch), ctx, rows)
            except TypeError as error:
                if widen or policy.half is None or not is_dtype_clash(error):
                    raise
                return run(batch, cutter, widen=True)
            if self.record is not None:
                self.record.append(policy.findings)
            return result, self.spec.changes(model, before)

        return self.cut(run, inputs.batch, self.site) if self.cut else run(inputs.batch, None)


def side_by_side(tallies: list[Tally]) -> Tally:
    """The tallies of all phases as one, as an evaluation reports them."""
    totals, collected, sums, weights = zip(*tallies, strict=True)
    entries = sum((each.entries for each in totals), ())
    names = [*RESERVED, *(entry.name for entry in entries)]
    if taken := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two values would be logged as {taken[0]!r}. Rename a phase or a metric.")
    return Tally(
        Totals(jnp.concatenate([each.values for each in totals]), entries),
        {name: arrays for each in collected for name, arrays in each.items()},
        jnp.concatenate(sums),
        jnp.concatenate(weights),
    )


def is_dtype_clash(error: TypeError) -> bool:
    """Whether a loop's carry, a branch or a lax operation met 16 bits where it had float32.

    Only tracing shows that, and JAX says so in the text alone.
    """
    return bool(re.search(r"\bb?float16\b", str(error)) and re.search(r"\bfloat32\b", str(error)))


def class_name(block: type | str) -> str:
    return block.__name__ if isinstance(block, type) else block.replace(":", ".").split(".")[-1]
