"""What one trace of the loss shows about a step, before anything is compiled."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from meshfit import jaxprs, trees
from meshfit.context import Context
from meshfit.data.sources import Source
from meshfit.objective import Inputs, Objective
from meshfit.program import Recipe
from meshfit.totals import Entry

_MOST_STEPS_PER_CALL = 32
# A call should end within a fraction of a second, so that a signal is answered promptly.
_FLOPS_PER_CALL = {"cpu": 2e10}
_ACCELERATOR_FLOPS_PER_CALL = 1e12
_DATA_PER_CALL = 16 * 2**20


@dataclasses.dataclass(frozen=True)
class Survey:
    # Of a whole step's matmuls, with the backward pass taken as twice the forward one.
    flops: int
    is_random: bool
    gathers: bool
    entries: tuple[Entry, ...]
    # Arrays that the model or the loss closes over, which are baked into the program.
    constants: list[Any]


def trial_inputs(example: Any, rows: int, training: bool = True) -> Inputs:
    """Inputs of `rows` rows, for use under a trace."""
    batch = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), example)
    step = jnp.zeros((), jnp.int32)
    return Inputs(batch, jnp.ones(rows, bool), step, jax.random.key(0), training)


def survey(recipe: Recipe, config: ConfigDict, example: Any) -> Survey:
    """`example` has the shapes of one example."""
    contexts: list[Context] = []
    objective = Objective(
        recipe.methods, recipe.blueprint, config, watcher=lambda _, ctx: contexts.append(ctx)
    )
    rows = -(-config.batch_size // config.microbatches)
    traced, tally = jax.make_jaxpr(
        lambda arrays: objective.loss(arrays, trial_inputs(example, rows))[0], return_shape=True
    )(recipe.shapes.model_arrays())
    return Survey(
        flops=3 * jaxprs.matmul_flops(traced.jaxpr) * config.batch_size // rows,
        is_random=jaxprs.uses(traced.jaxpr, "random_bits"),
        gathers=any(ctx._gathered for ctx in contexts),
        entries=tally.totals.entries,
        constants=[*traced.consts, *recipe.blueprint.constants],
    )


def evaluation_names(recipe: Recipe, config: ConfigDict, example: Any) -> list[str]:
    objective = Objective(recipe.methods, recipe.blueprint, config)
    rows = -(-config.batch_size // config.microbatches)
    tally = jax.eval_shape(
        lambda arrays: objective.loss(arrays, trial_inputs(example, rows, training=False))[0],
        recipe.shapes.model_arrays(),
    )
    return [entry.name for entry in tally.totals.entries]


def choose_steps_per_call(
    facts: Survey, config: ConfigDict, source: Source, example: Any, platform: str
) -> int:
    """As many small steps as fit a short call. No timing enters, so every host agrees."""
    if source.is_stream or source.buckets:
        return 1  # Whether there is a next batch, and its shape, are known only one at a time.
    if config.steps_per_call:
        return config.steps_per_call
    fitting = min(
        _MOST_STEPS_PER_CALL,
        _FLOPS_PER_CALL.get(platform, _ACCELERATOR_FLOPS_PER_CALL) // max(facts.flops, 1),
        _DATA_PER_CALL // max(config.batch_size * trees.total_bytes(example), 1),
    )
    return int(fitting) if fitting >= 4 else 1
