"""Finds out from a trace whether one example's loss depends on another example."""

from typing import Any

import jax
from jax.extend import core
from ml_collections import ConfigDict

from meshfit.model.policy import WHOLE_BATCH
from meshfit.step import jaxprs
from meshfit.step.objective import Objective
from meshfit.step.recipe import Recipe
from meshfit.step.survey import PRIME, TRIAL_ROWS, trial_inputs

COUPLING = (
    "The loss couples examples, so it sees only one device's rows under pmap and one microbatch "
    "under accumulation, and takes padding rows for examples. Use ctx.gather."
)


def couples_examples(
    recipe: Recipe, config: ConfigDict, example: Any, method: str = "loss"
) -> bool:
    """It misses what mixes rows by indexing alone, such as `x[permutation]`."""
    objective = Objective(recipe.methods, recipe.blueprint, config)

    def sums(arrays: Any) -> Any:
        if method == "outputs":
            return objective.outputs(arrays, trial_inputs(example, TRIAL_ROWS, training=False))
        return objective.loss(arrays, trial_inputs(example, TRIAL_ROWS))[0].sums

    try:
        jaxpr = jax.make_jaxpr(sums)(recipe.shapes.model_arrays()).jaxpr
    except Exception:  # It has traced at its real size, and takes no other.
        return False
    return _mixes_rows(jaxprs.without_dead_code(jaxpr))


def _mixes_rows(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        if WHOLE_BATCH not in str(equation.source_info.name_stack):
            sizes = (equation.invars[0].aval.shape[axis] for axis in _mixed_axes(equation))
            if any(size and size % PRIME == 0 for size in sizes):
                return True
            if any(map(_mixes_rows, core.jaxprs_in_params(equation.params))):
                return True
    return False


def _mixed_axes(equation: Any) -> Any:
    """The axes of the first operand along which the result depends on other elements."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        return params["dimension_numbers"][0][0]
    if name.startswith(("reduce_", "argm")):
        return params.get("axes", ())
    if name.startswith("cum"):
        return (params["axis"],)
    if name == "sort":
        return (params["dimension"],)
    if name == "rev":
        return params["dimensions"]
    if name == "slice":  # As in jnp.roll. A cut at a multiple of the rows splits no batch.
        return [axis for axis, start in enumerate(params["start_indices"]) if start % PRIME]
    return ()
