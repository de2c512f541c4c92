"""Finds the arrays that a loss has a gradient for, and warns of those that will not learn."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from meshfit.errors import some_of
from meshfit.step import jaxprs
from meshfit.step.jaxprs import AnyJaxpr, Atom

_NO_GRADIENT = ("stop_gradient", "sign", "floor", "ceil", "round")


def inputs_reached(body: AnyJaxpr, outputs: Collection[int]) -> set[int]:
    """The indices of the inputs that a gradient of these outputs can reach.

    When in doubt, as with a custom derivative, it counts an input as reached.
    """
    jaxpr = jaxprs.opened(body)[0]
    reached = set(_floats(jaxpr.outvars[i] for i in outputs))
    for equation in reversed(jaxpr.eqns):
        results = {i for i, v in enumerate(equation.outvars) if id(v) in reached}
        # What is written to a mutable array goes on by no result.
        if any(isinstance(v.aval, jax.ref.AbstractRef) for v in equation.invars):
            reached.update(map(id, equation.invars))
        elif results:
            reached.update(_floats(equation.invars[i] for i in _operands(equation, results)))
    return {i for i, v in enumerate(jaxpr.invars) if id(v) in reached}


def _floats(atoms: Iterable[Atom]) -> Iterator[int]:
    for atom in atoms:
        if jnp.issubdtype(getattr(atom.aval, "dtype", jnp.float32), jnp.inexact):
            yield id(atom)


def _operands(equation: JaxprEqn, results: set[int]) -> Iterable[int]:
    """The indices of the operands that get a cotangent from these results."""
    kind, inner = equation.primitive.name, jaxprs.bodies(equation)
    if kind in _NO_GRADIENT:
        return ()
    if kind == "optimization_barrier":
        return results
    if kind in (*jaxprs.CALLS, "shard_map"):
        return inputs_reached(inner[0], results)
    if kind == "cond":
        return {1 + i for branch in inner for i in inputs_reached(branch, results)}
    if kind == "scan":
        carry = jaxprs.scanned(equation)[0]
        while True:
            found = inputs_reached(inner[0], results)
            carried = {i - carry.start for i in found if carry.start <= i < carry.stop}
            if carried <= results:
                return found
            results = results | carried
    return range(len(equation.invars))


def describe(unreached: Sequence[str], plain: Sequence[str]) -> Iterator[str]:
    """The warnings for trained parameters with no gradient, and for bare arrays that have one."""
    if unreached:
        yield (
            f"The loss has no gradient for {some_of(unreached)}, which will not learn. The loss "
            "does not use it, or only through stop_gradient, an integer, a comparison or "
            "rounding. If that is meant, list it in config.freeze."
        )
    if plain:
        yield (
            f"The model holds {some_of(plain)} as a plain array, which will never be trained. "
            "Only an nnx.Param is, so the arrays of an Equinox layer are not. Wrap each in "
            "nnx.Param to train it, or in nnx.Variable if it is meant to stay as it is."
        )
