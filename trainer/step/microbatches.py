"""A batch in parts, and what it takes for `ctx.gather` to see all of them.

Row i goes to microbatch i mod k. That is the same on every topology, and no row has to leave its
device. A first pass collects what each part gathers; later ones are given the whole arrays.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshfit.errors import UsageError
from meshfit.model.blueprint import Arrays
from meshfit.model.context import Microbatch
from meshfit.step import jaxprs
from meshfit.step.objective import Inputs, Objective

# Calls the user's code. Gives its result, and the variables that it wrote.
Method = Callable[[Arrays, Inputs], tuple[Any, Arrays]]
Wholes = Sequence[jax.Array] | None


@dataclasses.dataclass(frozen=True)
class Microbatches:
    objective: Objective
    method: Method
    whole: Inputs  # All the rows in sight.

    @property
    def count(self) -> int:
        return self.objective.passes

    def call(self, arrays: Arrays, index: Any, wholes: Wholes) -> tuple[Any, Arrays, list[Any]]:
        """The method's result, what it wrote, and the rows that it gave to `ctx.gather`."""
        count, whole = self.count, self.whole
        batch, mask = jax.tree.map(
            lambda x: x.reshape(len(x) // count, count, *x.shape[1:])[:, index],
            (whole.batch, whole.mask),
        )
        part = Microbatch(index, count, wholes, []) if count > 1 else None
        key = jax.random.fold_in(whole.key, index)
        inputs = Inputs(batch, mask, whole.step, key, whole.training, part)
        return *self.method(arrays, inputs), part.given if part else []

    def each(
        self, arrays: Arrays, carried: Sequence[str], wholes: Wholes, pick: Callable[..., Any]
    ) -> Any:
        """`pick(result, given)` for each part, stacked. Variables in `carried` are handed on."""

        def one(variables: Arrays, index: jax.Array) -> tuple[Arrays, Any]:
            result, written, given = self.call(arrays | variables, index, wholes)
            return carry(variables, written), pick(result, given)

        start = {name: arrays[name] for name in carried}
        return jax.lax.scan(one, start, jnp.arange(self.count))[1]

    def join(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        """The whole batch's rows, from those of each microbatch here."""
        return [self.objective.view.gather(interleave(x)) for x in parts]

    def per_microbatch(self, arrays: Arrays, wholes: Sequence[jax.Array]) -> list[str]:
        """The variables that a gathering method writes from a microbatch's own rows, as BatchNorm
        does. Any other has one value for the whole batch, and is written once."""
        names: list[str] = []

        def trace(index: jax.Array, wholes: Wholes, variables: list[jax.Array]) -> Any:
            now = dict(zip(self.objective.blueprint.variables, variables, strict=True))
            _, written, given = self.call(arrays | now, index, wholes)
            names.extend(written)
            return [*written.values(), *given]

        variables = self.objective.blueprint.variables
        jaxpr = jax.make_jaxpr(trace)(0, wholes, [arrays[name] for name in variables]).jaxpr
        count = len(wholes)
        behind = {name: jaxprs.inputs_behind(jaxpr, [i]) for i, name in enumerate(names)}
        carried = [name for name in names if behind[name][0]]
        used = jaxprs.inputs_behind(jaxpr, range(len(names), len(jaxpr.outvars)))
        read = [n for n, flag in zip(variables, used[1 + count :], strict=True) if flag]
        if any(any(x[1 : 1 + count]) for x in (used, *(behind[n] for n in read if n in carried))):
            raise UsageError(
                "ctx.gather was given something computed from an earlier ctx.gather, which cannot "
                f"be exact with microbatches={self.count}. Compute it from the gathered arrays "
                "instead, or set microbatches=1."
            )
        return carried

    def results(self, arrays: Arrays) -> Any:
        """For a method that gathers, outside training: each part's result, stacked."""
        wholes = self.join(self.each(arrays, (), None, lambda _, given: given))
        self.per_microbatch(arrays, wholes)
        return self.each(arrays, (), wholes, lambda result, _: result)


def carry(variables: Arrays, written: Arrays) -> Arrays:
    return {name: written.get(name, x) for name, x in variables.items()}


def interleave(parts: jax.Array) -> jax.Array:
    """From the axes (microbatch, row, ...) to the rows in the batch's order."""
    return jax.lax.collapse(parts.swapaxes(0, 1), 0, 2)
