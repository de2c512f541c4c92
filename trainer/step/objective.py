"""Runs the user's traced methods on the model, as pure functions of its arrays."""

import dataclasses
import functools
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from meshfit.errors import UsageError, some_of, suggest
from meshfit.metrics.totals import RESERVED, Tally, Totals, total_up
from meshfit.model import constraints
from meshfit.model import site as sites
from meshfit.model.blueprint import Arrays, Blueprint
from meshfit.model.context import Context, Microbatch, gathered_blindly, rows_of
from meshfit.model.interception import intercepted
from meshfit.model.policy import WHOLE_BATCH, Policy
from meshfit.model.routing import IMBALANCE, Imbalance, routings
from meshfit.model.view import View
from meshfit.step import jaxprs
from meshfit.step.keys import Purpose, random_key
from meshfit.step.phases import ONLY, prefixed


class Methods(Protocol):
    """The traced methods of a `Trainer`."""

    def loss(self, model: Any, batch: Any, ctx: Context) -> Any: ...
    def make_phases(self) -> Any: ...
    def outputs(self, model: Any, batch: Any, ctx: Context) -> Any: ...
    def after_update(self, model: Any, ctx: Context) -> None: ...

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls anything else that may reach the user's code."""


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What one call of `loss` or `outputs` works on."""

    batch: Any
    mask: jax.Array
    step: jax.Array
    key: jax.Array
    training: bool
    microbatch: Microbatch | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    methods: Methods
    blueprint: Blueprint
    config: ConfigDict
    view: View = dataclasses.field(default_factory=View)
    # Whether weights or positions are split, and the compiler needs telling where activations are.
    pin_rows: bool = False
    # Shown what each trace did.
    watcher: Callable[[Policy, Context], None] | None = None
    # Intercept every module, even with nothing to do, so that the policy lists all calls.
    list_calls: bool = False
    # The phase whose loss it runs. With None it runs every one's, on the same weights.
    phase: str | None = None

    @property
    def passes(self) -> int:
        """How many calls of the loss a batch takes. A pipeline cuts its own microbatches."""
        return 1 if self.view.site.axis("stages") else self.config.microbatches

    def loss(self, arrays: Arrays, inputs: Inputs) -> tuple[Tally, Arrays]:
        """The totals of the rows in sight, and the variables that the call wrote."""
        if self.phase is None:
            names = self.methods.make_phases() or [ONLY]
            each = [dataclasses.replace(self, phase=name).loss(arrays, inputs) for name in names]
            return _side_by_side([tally for tally, _ in each]), each[-1][1]
        if self.phase != ONLY:
            own = jax.random.fold_in(inputs.key, zlib.crc32(self.phase.encode()) >> 1)
            inputs = dataclasses.replace(inputs, key=own)
        result, changes, ctx = self._call(self._users_loss, arrays, inputs)
        with jax.named_scope(WHOLE_BATCH):
            tally = total_up(result, rows_of(ctx), functools.partial(prefixed, self.phase))
        parameters = [name for name in self.blueprint.parameters if name in changes]
        if parameters:
            self._refuse_writes(parameters, arrays, inputs)
        written = {name: value for name, value in changes.items() if name not in parameters}
        self._check_padding(inputs.training, ctx, written)
        return tally, self.view.agree(written)

    def _users_loss(self, model: nnx.Module, batch: Any, ctx: Context) -> Any:
        methods = self.methods
        if self.phase == ONLY:
            result = methods.loss(model, batch, ctx)
        else:
            result = methods.run(lambda: methods.make_phases()[self.phase].loss(model, batch, ctx))
        if self.blueprint.has_experts and (records := routings(model, len(rows_of(ctx).mask))):
            metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
            metrics.setdefault(IMBALANCE, Imbalance(records))
            return metrics
        return result

    def outputs(self, arrays: Arrays, inputs: Inputs) -> Any:
        result, _, ctx = self._call(self.methods.outputs, arrays, inputs)
        try:
            return jax.tree.map(rows_of(ctx).own, result)
        except UsageError as error:
            raise UsageError(f"An array from outputs() {error}") from None

    def after_update(self, arrays: Arrays, step: jax.Array) -> Arrays:
        key = random_key(self.config.seed, Purpose.UPDATE, step)
        model, before, own_key = self._build(arrays, key, training=True)
        self.methods.after_update(model, Context(True, step, own_key))
        return self.blueprint.changes(model, before)

    def _build(self, arrays: Arrays, key: jax.Array, training: bool) -> tuple[nnx.Module, Any, Any]:
        model_key, own_key = jax.random.split(key)
        arrays = arrays | self.blueprint.random_state(model_key)
        return self.blueprint.build(arrays, training), arrays, own_key

    def _call(
        self, method: Callable[..., Any], arrays: Arrays, inputs: Inputs, widen: bool = False
    ) -> tuple[Any, Arrays, Context]:
        view = self.view
        model, before, key = self._build(arrays, view.key(inputs.key), inputs.training)
        ctx = Context(
            inputs.training,
            inputs.step,
            key,
            inputs.mask,
            view.strategy,
            microbatch=inputs.microbatch,
        )
        policy = Policy(
            axis_name=view.axis_name,
            bfloat16=self.config.precision == "bfloat16",
            widen_layers=widen,
            remat=frozenset(map(class_name, self.config.remat) if inputs.training else ()),
            keeps_matmuls=self.config.remat_policy == "matmuls",
            offloads="activations" in self.config.offload,
            rows=len(inputs.mask),
            pin=view.pin_rows if self.pin_rows else None,
            watch=self.list_calls,
        )
        site = dataclasses.replace(view.site, parts=self.config.microbatches // self.passes)
        try:
            with (
                intercepted(model, policy) as classes,
                constraints.translated(view.site, self.config.strategy.rules, classes),
                policy.applied(),
                sites.current(site),
            ):
                # A copy of the containers, since `loss` may well pop from its batch.
                result = method(model, jax.tree.map(lambda x: x, inputs.batch), ctx)
        except TypeError as error:
            if widen or not (policy.bfloat16 and is_dtype_clash(error)):
                raise
            return self._call(method, arrays, inputs, widen=True)
        if not self.phase:  # One phase need not call every block: the survey checks them together.
            refuse_unused_remat([policy])
        if self.watcher:
            self.watcher(policy, ctx)
        return result, self.blueprint.changes(model, before), ctx

    def _refuse_writes(self, names: list[str], arrays: Arrays, inputs: Inputs) -> None:
        """Flax's transforms assign parameters too, unchanged; the traced program tells which."""
        if inputs.microbatch:  # What this trace gathers is no part of the step.
            inputs = dataclasses.replace(inputs, microbatch=inputs.microbatch._replace(given=[]))

        def assigned(*values: jax.Array) -> list[jax.Array]:
            given = arrays | dict(zip(names, values, strict=True))
            after = given | self._call(self._users_loss, given, inputs)[1]
            return [after[name] for name in names]

        jaxpr = jax.make_jaxpr(assigned)(*(arrays[name] for name in names)).jaxpr
        if written := [name for i, name in enumerate(names) if jaxprs.copied_input(jaxpr, i) != i]:
            raise UsageError(
                f"loss() wrote to the parameter {some_of(written)}, which would happen once per "
                "microbatch and device. Do it in after_update, or keep the value in an "
                "nnx.Variable that is not an nnx.Param."
            )

    def _check_padding(self, training: bool, ctx: Context, written: Arrays) -> None:
        size, parts = self.config.batch_size, self.view.shards * self.config.microbatches
        if not training and gathered_blindly(ctx):
            warnings.warn(
                "loss() uses ctx.gather but not ctx.mask, so in a last, short batch it will take "
                "padding rows for examples. Leave them out with ctx.gather(ctx.mask).",
                stacklevel=1,
            )
        if not (training and self.view.pads(size, self.config.microbatches)):
            return
        if any(map(self.blueprint.is_live_statistic, written)):
            reason = "a model with BatchNorm"
        elif gathered_blindly(ctx):
            reason = "a loss that uses ctx.gather without ctx.gather(ctx.mask)"
        else:
            return
        over = f"{self.view.shards} devices"
        if self.config.microbatches > 1:
            over += f" × {self.config.microbatches} microbatches"
        below = size - size % parts
        options = " or ".join(str(n) for n in (below, below + parts) if n)
        raise UsageError(
            f"batch_size={size} cannot be split over {over} for {reason}; use {options}"
        )


def refuse_unused_remat(policies: list[Policy]) -> None:
    if unused := sorted(policies[0].remat.difference(*(p.rematerialised for p in policies))):
        hint = suggest(unused[0], {name for policy in policies for name, _ in policy.calls})
        raise UsageError(f"remat: the loss calls no module of class {unused[0]!r}. {hint}")


def _side_by_side(tallies: list[Tally]) -> Tally:
    totals, sums, weights, scalars = zip(*tallies, strict=True)
    entries = sum((each.entries for each in totals), ())
    names = [*RESERVED, *(entry.name for entry in entries)]
    if taken := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two values would be logged as {taken[0]!r}. Rename a phase or a metric.")
    values = jnp.concatenate([each.values for each in totals])
    return Tally(
        Totals(values, entries), jnp.concatenate(sums), jnp.concatenate(weights), sum(scalars, ())
    )


def is_dtype_clash(error: TypeError) -> bool:
    """Whether a loop's carry, a branch or a lax operation met bfloat16 where it had float32.

    Only tracing shows that, and JAX says so in the text alone.
    """
    return bool(re.search(r"\bbfloat16\b", str(error)) and re.search(r"\bfloat32\b", str(error)))


def class_name(block: type | str) -> str:
    return block.__name__ if isinstance(block, type) else block.replace(":", ".").split(".")[-1]
