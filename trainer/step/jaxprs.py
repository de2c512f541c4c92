"""Facts read from traced programs."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval


def _inner(equation: Any) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def uses(jaxpr: Any, primitive: str) -> bool:
    return any(
        equation.primitive.name == primitive or any(uses(j, primitive) for j in _inner(equation))
        for equation in jaxpr.eqns
    )


def dtypes(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield from (v.aval.dtype for v in equation.outvars if hasattr(v.aval, "dtype"))
        for body in _inner(equation):
            yield from dtypes(body)


def without_dead_code(jaxpr: Any) -> Any:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def marks(jaxpr: Any, in_loop: bool = False) -> Iterator[tuple[str, bool]]:
    """Each `checkpoint_name`, and whether it is inside a loop."""
    for equation in jaxpr.eqns:
        kind = equation.primitive.name
        if kind == "name":
            yield equation.params["name"], in_loop
        for body in _inner(equation):
            yield from marks(body, in_loop or kind in ("scan", "while"))


def matmul_flops(jaxpr: Any, narrow_only: bool = False) -> int:
    """Operations in matmuls and convolutions, at two per multiply-add.

    With `narrow_only`, in those whose operands have fewer than 32 bits.
    """
    total = 0
    for equation in jaxpr.eqns:
        kind, params = equation.primitive.name, equation.params
        if kind in ("dot_general", "conv_general_dilated"):
            if narrow_only and any(v.aval.dtype.itemsize > 2 for v in equation.invars):
                continue
            right = equation.invars[1].aval.shape
            if kind == "dot_general":
                summed = params["dimension_numbers"][0][1]
            else:
                summed = params["dimension_numbers"].rhs_spec[1:]
            total += 2 * equation.outvars[0].aval.size * math.prod(right[i] for i in summed)
        elif inner := [matmul_flops(j, narrow_only) for j in _inner(equation)]:
            total += max(inner) * _repeats(kind, params)
    return total


def _repeats(kind: str, params: dict[str, Any]) -> int:
    """How often an equation runs its body, over all devices."""
    if kind == "scan":
        return params["length"]
    if kind == "shard_map":
        return params["mesh"].size
    if kind == "pallas_call":
        return math.prod(n for n in params["grid_mapping"].grid if isinstance(n, int))
    return 1


def inputs_behind(jaxpr: Any, outputs: Collection[int]) -> list[bool]:
    """For each input, whether the outputs with these indices depend on it."""
    return partial_eval.dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])[1]


def copied_input(jaxpr: Any, output: int) -> int | None:
    """The index of the input that an output merely passes on, if it does."""
    makers = {id(v): (e, i) for e in jaxpr.eqns for i, v in enumerate(e.outvars)}
    variable = jaxpr.outvars[output]
    while id(variable) in makers:
        equation, index = makers[id(variable)]
        bodies = [j for j in _inner(equation) if len(j.outvars) == len(equation.outvars)]
        if equation.primitive.name in ("transpose", "sharding_constraint", "stop_gradient"):
            variable = equation.invars[0]
        elif bodies and None not in (sources := [copied_input(j, index) for j in bodies]):
            # Calls, scans, loops and branches all take their body's inputs last.
            variable = equation.invars[(sources[0] or 0) - len(bodies[0].invars)]
        else:
            return None
    return next((i for i, v in enumerate(jaxpr.invars) if v is variable), None)
