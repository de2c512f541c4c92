"""Finds LoRA adapters that would not learn, as the loss passes them by or reads their kernel."""

from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn

from meshfit.errors import UsageError, some_of
from meshfit.model.lora import ADAPTED
from meshfit.model.quantization import WIDEN_CALL
from meshfit.step import jaxprs
from meshfit.step.jaxprs import AnyJaxpr

# The ways to apply a kernel to something else. A penalty on it applies it only to itself.
_USES = (*jaxprs.MATMULS, "mul", "gather")


def refuse_direct_reads(
    body: AnyJaxpr, layers: Sequence[str | None], calls: Sequence[JaxprEqn] = ()
) -> list[str | None]:
    """Raises if a jaxpr applies an adapted kernel anywhere but in the call of its layer.

    `layers` has, for each input, the path of the adapted layer whose kernel it is, if any. The
    result is the same for the outputs that are made from a kernel.
    """
    jaxpr = jaxprs.opened(body)[0]
    # Calls, scans, loops and branches all take their body's inputs last.
    held = dict(zip(map(id, reversed(jaxpr.invars)), reversed(layers), strict=False))
    for equation in jaxpr.eqns:
        operands, kind = [held.get(id(v)) for v in equation.invars], equation.primitive.name
        path = next((x for x in operands if x is not None), None)
        if path is None or ADAPTED in str(equation.source_info.name_stack):
            continue
        pairs = zip(equation.invars, operands, strict=True)
        has_other = any(x is None and getattr(v.aval, "size", 0) > 1 for v, x in pairs)
        results: list[str | None] = [path] * len(equation.outvars)
        inner = [x for x in jaxprs.bodies(equation) if len(x.outvars) == len(results)]
        if inner and equation.params.get("name") != WIDEN_CALL:
            for each in inner:
                results = refuse_direct_reads(each, operands, [*calls, equation])
        elif kind == "optimization_barrier":
            results = operands
        elif kind in _USES and has_other:
            raise UsageError(
                f"lora: {jaxprs.users_line([*calls, equation]) or 'the loss'} uses the kernel of "
                f"{path or 'the model'} directly, and so misses its adapter. Call the layer, or "
                "leave it out of lora.targets."
            )
        elif kind == "add" and has_other:  # As when the user merges the adapter in.
            continue
        made = zip(equation.outvars, results, strict=True)
        held |= {id(v): x for v, x in made if getattr(v.aval, "size", 0) > 1}
    return [held.get(id(v)) for v in jaxpr.outvars]


def refuse_unreached(adapted: Collection[str], reached: Collection[str], are_named: bool) -> None:
    """Raises if the loss reaches no adapted layer, or misses one and `lora.targets` names them."""
    if (missed := [x or "the model" for x in adapted if x not in reached]) and (
        are_named or not reached
    ):
        raise UsageError(
            f"lora: the loss does not depend on the adapters of {some_of(missed)}, so they would "
            "never train. Have lora.targets name only layers that the loss calls."
        )
