"""What one trace of the loss shows about a step, before anything is compiled."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.data.sources import Source
from meshfit.errors import UsageError, some_of
from meshfit.metrics.totals import Entry, Tally
from meshfit.model import linen_keys
from meshfit.model.context import Context, Microbatch, needs_whole_batch, rows_of
from meshfit.model.policy import Policy
from meshfit.model.view import has_length
from meshfit.step import jaxprs, wrapped
from meshfit.step.forms import form_for
from meshfit.step.objective import Inputs, Objective, refuse_unused_remat
from meshfit.step.recipe import Recipe
from meshfit.units import format_bytes

_MOST_STEPS_PER_CALL = 32
_DATA_PER_CALL = 16 * 2**20
# A loop around the step about doubles the time to compile it, which by now is minutes.
_MOST_ARRAYS_IN_A_LOOP = 2000
_LARGE_CONSTANT_BYTES = 4_000_000
# Tracing with a prime in the number of rows shows which arrays grow with it: their sizes have
# that factor. The 8 leaves room for models that cut a batch into parts.
PRIME = 10007
TRIAL_ROWS = 8 * PRIME

REDUCED_ROWS = (
    "The loss has a scalar that is computed from the batch, as by .mean(). That counts padding "
    "rows, and sees one device's rows under pmap and one microbatch under accumulation. Add "
    "per-example values instead, as in Mean(a, mask) + b, or compute it from ctx.gather."
)


@dataclasses.dataclass(frozen=True)
class Survey:
    # Of a whole step's matmuls, with the backward pass taken as twice the forward one.
    flops: int
    trained_arrays: int
    is_random: bool
    gathers: bool
    # Whether the loss has a scalar that the user reduced from the rows in sight.
    reduces_rows: bool
    entries: tuple[Entry, ...]
    heads: frozenset[int]  # The query heads of each call of `layers.attention`.
    # By mesh width, how many numbers of a batch's forward pass the layers hand to it.
    handed: dict[str, int]
    # Arrays that the model or the loss closes over, which are baked into the program.
    constants: list[Any]
    # Settings that do not do what their user will think.
    surprises: list[str]

    def hazards(self) -> Iterator[str]:
        yield from self.surprises
        if self.reduces_rows:
            yield REDUCED_ROWS
        sizes = {id(x): (x, trees.total_bytes(x)) for x in self.constants}
        if large := [
            f"{x.dtype}{list(x.shape)} ({format_bytes(size)})"
            for x, size in sizes.values()
            if size >= _LARGE_CONSTANT_BYTES
        ]:
            yield (
                f"The model or the loss captures {some_of(large)} as a constant, so it is copied "
                "into the compiled program and whole onto every device. Load weights in "
                "make_weights, keep tables in an nnx.Variable that it fills, and pass data "
                "through the batch."
            )


def trial_inputs(example: Any, rows: int, training: bool = True, parts: int = 1) -> Inputs:
    """Inputs of `rows` rows, which are one of `parts` microbatches, for use under a trace."""
    batch = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), example)
    step = jnp.zeros((), jnp.int32)
    part = Microbatch(0, parts, None, []) if parts > 1 else None
    return Inputs(batch, jnp.ones(rows, bool), step, jax.random.key(0), training, part)


def survey(recipe: Recipe, config: ConfigDict, example: Any) -> Survey:
    """`example` has the shapes of one example."""
    traces: list[tuple[Policy, Context]] = []
    objective = Objective(
        recipe.methods,
        recipe.blueprint,
        config,
        watcher=lambda *seen: traces.append(seen),
        list_calls=config.strategy.sequence > 1,
    )
    rows = -(-config.batch_size // config.microbatches)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), example)

    def loss(batch: Any, arrays: Any) -> Tally:
        inputs = trial_inputs(example, rows, True, config.microbatches)
        return objective.loss(arrays, dataclasses.replace(inputs, batch=batch))[0]

    traced, tally = jax.make_jaxpr(loss, return_shape=True)(batch, recipe.shapes.model_arrays())
    has_gathered = any(rows_of(ctx).gathered for _, ctx in traces)
    _refuse_repeated_draws(traced.jaxpr)
    refuse_unused_remat([policy for policy, _ in traces])
    handed = sum((policy.handed for policy, _ in traces), collections.Counter[str]())
    end = len(traced.jaxpr.outvars)
    behind_scalars = jaxprs.inputs_behind(traced.jaxpr, range(end - len(tally.scalars), end))
    return Survey(
        flops=3 * jaxprs.matmul_flops(traced.jaxpr) * config.batch_size // rows,
        trained_arrays=len(recipe.trained),
        is_random=jaxprs.uses(traced.jaxpr, "random_bits"),
        gathers=has_gathered,
        reduces_rows=not has_gathered and any(behind_scalars[: len(jax.tree.leaves(batch))]),
        entries=tally.totals.entries,
        heads=frozenset().union(*(policy.heads for policy, _ in traces)),
        handed={key: count * config.batch_size // rows for key, count in handed.items()},
        constants=[*traced.consts, *recipe.blueprint.constants],
        surprises=list(_surprises(recipe, config, [policy for policy, _ in traces], traced.jaxpr)),
    )


def _refuse_repeated_draws(jaxpr: Any) -> None:
    marks = list(jaxprs.marks(jaxprs.without_dead_code(jaxpr)))
    fixed = [(name, in_loop) for name, in_loop in marks if name.startswith(linen_keys.FIXED)]
    is_reused = len(set(fixed)) < len(fixed) or any(in_loop for _, in_loop in fixed)
    if is_reused or linen_keys.REPEATED in dict(marks):
        raise UsageError(
            "A Linen module draws random numbers inside a JAX loop, a vmap, or a jitted function "
            "that is called twice, where it would draw the same ones each time. Give each call a "
            "key, as in model(x, rngs=key), or use Linen's own transforms inside the module."
        )


def _surprises(
    recipe: Recipe, config: ConfigDict, policies: list[Policy], jaxpr: Any
) -> Iterator[str]:
    policy, width = policies[0], config.strategy.sequence
    shapes = [shape for each in policies for shape in each.shapes]
    if (
        width > 1
        and not any(p.heads for p in policies)
        and not any(has_length(s, width) for s in shapes)
    ):
        yield (
            f"strategy.sequence={width} has nothing to split, so devices repeat each other's work: "
            f"no module returns an array with the axes (batch, length, ...) and a length of at "
            f"least {width}. Set strategy.sequence=1."
        )
    if config.remat_policy and not config.remat:
        yield "remat_policy has no effect until remat names a block."
    narrow, total = jaxprs.matmul_flops(jaxpr, narrow_only=True), jaxprs.matmul_flops(jaxpr)
    if config.precision == "bfloat16" and narrow < total / 2:
        fix = "Cast the operands of your own matmuls with .astype(jnp.bfloat16)."
        if policy.wide_layers:
            fix = f"These layers name a dtype: {some_of(policy.wide_layers)}. Leave it as None."
        yield f"precision='bfloat16' reaches only {narrow / total:.0%} of the arithmetic. {fix}"
    if policy.dropouts and not any(policy.dropouts):
        yield (
            "The Linen module keeps all of its dropout off in training. If a field such as "
            "deterministic=True does that, make the module with deterministic=False: meshfit turns "
            "dropout off for evaluation."
        )
    if recipe.blueprint.statistics and wrapped.is_schedule_free(recipe.shapes.opt_state):
        yield (
            "A schedule-free optimizer's weights are evaluated with batch statistics that were "
            "measured at its other weights, so evaluation may be off. Use LayerNorm or GroupNorm, "
            "or another optimizer with ema_decay."
        )


def evaluation_names(recipe: Recipe, config: ConfigDict, example: Any) -> list[str]:
    objective = Objective(recipe.methods, recipe.blueprint, config)
    rows = -(-config.batch_size // config.microbatches)
    tally = jax.eval_shape(
        lambda arrays: objective.loss(
            arrays, trial_inputs(example, rows, False, config.microbatches)
        )[0],
        recipe.shapes.model_arrays(),
    )
    return [entry.name for entry in tally.totals.entries]


def gathers(recipe: Recipe, config: ConfigDict, example: Any, method: str) -> bool:
    """Whether `loss` or `outputs` calls `ctx.gather` outside training."""
    seen: list[Context] = []
    objective = Objective(
        recipe.methods, recipe.blueprint, config, watcher=lambda _, ctx: seen.append(ctx)
    )
    rows = -(-config.batch_size // config.microbatches)
    jax.eval_shape(
        lambda arrays: getattr(objective, method)(
            arrays, trial_inputs(example, rows, False, config.microbatches)
        ),
        recipe.shapes.model_arrays(),
    )
    return any(map(needs_whole_batch, seen))


def choose_steps_per_call(
    facts: Survey,
    config: ConfigDict,
    source: Source,
    example: Any,
    platform: str,
    periods: Iterable[int | None] = (),
) -> int:
    """As many small steps as fit a short call. No timing enters, so every host agrees.

    `periods` are the steps between the calls of each callback.
    """
    if source.is_stream or source.buckets:
        return 1  # Whether there is a next batch, and its shape, are known only one at a time.
    if config.steps_per_call:
        return config.steps_per_call
    if facts.trained_arrays > _MOST_ARRAYS_IN_A_LOOP:
        return 1
    form = form_for(platform)
    count = min(
        _MOST_STEPS_PER_CALL,
        int(form.flops_per_call // max(facts.flops, 1)),
        _DATA_PER_CALL // max(config.batch_size * trees.total_bytes(example), 1),
    )
    if not form.counts_steps:
        # A call that a hook cuts short costs as much as a whole one, so let none be cut.
        every = (config.log_every, config.eval_every, config.checkpoint.every, *periods)
        period = math.gcd(*filter(None, every))
        count = next((n for n in range(count, 1, -1) if period % n == 0), 1)
    return count if count >= 4 else 1
