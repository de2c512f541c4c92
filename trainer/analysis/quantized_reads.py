"""Finds code that computes with a quantised kernel's integer codes, as if they were its values.

A kernel reads as its values. But the leaves of the model's state, which a weight penalty may sum
over, are the stored arrays.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from meshfit.errors import UsageError
from meshfit.model.quantization import WIDEN_CALL
from meshfit.step import jaxprs
from meshfit.step.jaxprs import AnyJaxpr

# What loops and Flax's transforms do to the arrays that they pass on.
_MOVES = {
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "gather"),
    *("split", "unstack", "stack", "concatenate", "select_n", "copy", "stop_gradient", "name"),
    *("sharding_constraint", "device_put"),
}


def refuse_reading_codes(
    body: AnyJaxpr, kernels: Sequence[str | None], calls: Sequence[JaxprEqn] = ()
) -> list[str | None]:
    """Raises if a jaxpr does more with codes than move and widen them.

    `kernels` has, for each input, the path of the kernel whose codes it is, if any. The result is
    the same for the outputs.
    """
    jaxpr = jaxprs.opened(body)[0]
    # Calls, scans, loops and branches all take their body's inputs last.
    held = dict(zip(map(id, reversed(jaxpr.invars)), reversed(kernels), strict=False))
    for equation in jaxpr.eqns:
        operands = [held.get(id(v)) for v in equation.invars]
        path = next(filter(None, operands), None)
        if path is None or equation.params.get("name") == WIDEN_CALL:
            continue
        results: list[str | None] = [path] * len(equation.outvars)
        if inner := [x for x in jaxprs.bodies(equation) if len(x.outvars) == len(results)]:
            for each in inner:
                results = refuse_reading_codes(each, operands, [*calls, equation])
        elif equation.primitive.name == "optimization_barrier":
            results = operands
        elif equation.primitive.name not in _MOVES:
            line = jaxprs.users_line([*calls, equation])
            raise UsageError(
                f"quantize: {line or 'the loss'} computes with the integer codes of {path}, as "
                "jax.tree.leaves gives them from the model's state. Read a kernel's values with "
                "layer.kernel[...], or the whole state's with nnx.to_pure_dict."
            )
        held |= dict(zip(map(id, equation.outvars), results, strict=True))
    return [held.get(id(v)) for v in jaxpr.outvars]
