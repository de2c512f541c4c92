"""Runs the trace of a whole batch in microbatches, wherever its rows stay apart.

The trace is sorted into passes. A pass is all the row-wise work that can be done before something
needs the whole batch, such as a sum over rows. It runs as one loop over the microbatches, under
activation checkpointing, so only what one pass hands to the next is ever held for all rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import JaxprEqn

from meshfit import trees
from meshfit.analysis import primitives
from meshfit.errors import UsageError
from meshfit.model.site import Site
from meshfit.step import jaxprs
from meshfit.step.jaxprs import MATMULS
from meshfit.step.microbatches import RowAxis, scan_parts

# Reductions that can go over a row's own axes first, and over the rows afterwards.
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")


@dataclasses.dataclass(frozen=True, eq=False)
class RowWiseCall:
    """A call of the model that is proven to keep rows apart. It can run on any microbatch.

    Attributes:
        run: Takes the microbatch's size and number, and the operands. Gives the results.
        has_rows: For each operand, whether its first axis holds the batch's rows.
        results: The shape and dtype of each, for the whole batch.
        result_axes: Where each has the rows, if the operands' axis holds each row once, in order.
            None for one that is the same for every microbatch, or is carried.
        carried: By result, the operand that it replaces in the next microbatch.
        is_transposed: Whether the user's code had that first axis second, as a time-major one.
    """

    run: Callable[[int, jax.Array, Sequence[jax.Array]], Sequence[jax.Array]]
    has_rows: Sequence[bool]
    results: Sequence[Any]
    result_axes: Sequence[RowAxis | None]
    carried: dict[int, int]
    is_transposed: bool


# Stands for a `RowWiseCall` in the trace that `Passes.run_trace` is given. It is never compiled.
CALL = core.Primitive("row_wise_call")
CALL.multiple_results = True
CALL.def_abstract_eval(lambda *operands, call: call.results)


@dataclasses.dataclass(eq=False)
class _Value:
    """An array of the trace."""

    aval: Any
    array: Any = None  # For all rows, once it has been computed so.
    rows: RowAxis | None = None
    maker: "_Operation | None" = None


@dataclasses.dataclass(eq=False)
class _Operation:
    """One equation of the trace, or one `RowWiseCall`."""

    # Takes the operands; and on a microbatch, its size and number too.
    run: Callable[..., Sequence[jax.Array]]
    operands: Sequence[_Value]
    results: Sequence[_Value]
    # Where each operand is cut. None if the operation needs the whole batch.
    cuts: Sequence[RowAxis | None] | None = None
    equation: JaxprEqn | None = None
    call: RowWiseCall | None = None
    level: int = 0  # The pass that it is in, or comes just before.

    @functools.cached_property
    def updates(self) -> dict[_Value, _Value]:
        """Maps each batch statistic among the operands to its new value among the results."""
        carried = self.call.carried if self.call else {}
        return {self.operands[old]: self.results[new] for new, old in carried.items()}


class Passes:
    """Sorts operations into passes, and runs them.

    Attributes:
        held_bytes: The size of the whole-batch arrays that the loops have produced so far.
        loops: How many passes ran in microbatches.
    """

    def __init__(self, rows: int, count: int, site: Site) -> None:
        self._rows, self._count, self._site = rows, count, site
        self._operations: list[_Operation] = []
        self._batch: list[_Value] = []
        self._last_effect = 0
        self.held_bytes = self.loops = 0

    def run_trace(self, trace: core.ClosedJaxpr, batch: Sequence[jax.Array]) -> list[jax.Array]:
        """The results of a trace whose inputs are the arrays of a batch."""
        self._batch = [_Value(jax.typeof(x), x, RowAxis()) for x in batch]
        return self._run(self._read(trace, self._batch))

    def run_call(self, call: RowWiseCall, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """The results of one call, in a loop of its own."""
        return self._run(self._add_call(call, [_Value(jax.typeof(x), x) for x in operands]))

    # Sorting.

    def _read(self, body: jaxprs.AnyJaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = jaxprs.opened(body)
        given = [_Value(v.aval, x) for v, x in zip(jaxpr.constvars, consts, strict=True)]
        given += inputs
        values = dict(zip(map(id, (*jaxpr.constvars, *jaxpr.invars)), given, strict=True))

        def find(atom: jaxprs.Atom) -> _Value:
            if isinstance(atom, core.Literal):
                return _Value(atom.aval, atom.val)
            return values[id(atom)]

        for equation in jaxpr.eqns:
            operands = list(map(find, equation.invars))
            if equation.primitive is CALL:
                results = self._add_call(equation.params["call"], operands)
            elif _is_plain_call(equation):
                results = self._read(jaxprs.bodies(equation)[0], operands)
            else:
                results = self._add_equation(equation, operands)
            values.update(zip(map(id, equation.outvars), results, strict=True))
        return list(map(find, jaxpr.outvars))

    def _add(self, operation: _Operation) -> Sequence[_Value]:
        cuts = operation.cuts or [None] * len(operation.operands)
        for value, cut in zip(operation.operands, cuts, strict=True):
            if maker := value.maker:
                is_at_hand = maker.cuts is None or (cut is not None and cut == value.rows)
                # Two calls of one BatchNorm take turns in each microbatch, as in a plain loop.
                is_at_hand |= value in maker.updates.values() and value in operation.updates
                operation.level = max(operation.level, maker.level + (not is_at_hand))
        if operation.equation and operation.equation.effects:  # They keep their order.
            self._last_effect = operation.level = max(operation.level, self._last_effect)
        for result in operation.results:
            result.maker = operation
        self._operations.append(operation)
        return operation.results

    def _add_call(self, call: RowWiseCall, operands: Sequence[_Value]) -> Sequence[_Value]:
        known = [x.rows for x, flag in zip(operands, call.has_rows, strict=True) if flag and x.rows]
        where = next((rows for rows in known if rows.axis == 0), RowAxis())
        if call.carried and where not in known and (known or call.is_transposed):
            raise UsageError(
                f"With microbatches={self._count}, batch statistics are per microbatch, but it is "
                "not clear which axis of a BatchNorm's input has the batch's rows. Call the model "
                "with the rows on the first axis and transpose inside it, or set microbatches=1."
            )
        results = [
            _Value(aval, rows=at and RowAxis(at.axis, at.inner * where.inner))
            for aval, at in zip(call.results, call.result_axes, strict=True)
        ]
        cuts = [where if flag else None for flag in call.has_rows]
        run = lambda arrays, size, number: call.run(size, number, arrays)  # noqa: E731
        return self._add(_Operation(run, operands, results, cuts, call=call))

    def _add_equation(self, equation: JaxprEqn, operands: Sequence[_Value]) -> Sequence[_Value]:
        results, passage = [_Value(v.aval) for v in equation.outvars], None
        if placed := [(i, x.rows) for i, x in enumerate(operands) if x.rows]:
            passage = primitives.follow(equation, *placed[0], self._rows)
        if passage and not passage.dimension.is_summed:
            cuts, dimension = passage.operands, passage.dimension
            if all(cuts[i] == rows for i, rows in placed):
                for result, rows in zip(results, passage.results, strict=True):
                    result.rows = rows

                def run(
                    arrays: Sequence[jax.Array], size: int = self._rows, number: object = None
                ) -> Sequence[jax.Array]:
                    params = primitives.resized(equation, dimension, self._rows, size)
                    return jaxprs.bind(equation, arrays, params)

                return self._add(_Operation(run, operands, results, cuts, equation))
        params = equation.params
        if placed and equation.primitive.name in _REDUCTIONS and len(params["axes"]) > 1:
            operands, params = self._reduce_within_rows(equation, operands[0])
        whole = functools.partial(jaxprs.bind, equation, params=params)
        return self._add(_Operation(whole, operands, results, equation=equation))

    def _reduce_within_rows(self, equation: JaxprEqn, operand: _Value) -> tuple[Any, Any]:
        """Adds the row-wise share of a reduction. Gives the operands and params of the rest."""
        assert operand.rows
        axes, (axis, inner) = equation.params["axes"], operand.rows
        first = equation.params | {"axes": tuple(a for a in axes if a != axis)}
        shape = [n for a, n in enumerate(operand.aval.shape) if a not in first["axes"]]
        rows = RowAxis(axis - sum(a < axis for a in axes), inner)
        result = _Value(jax.core.ShapedArray(shape, operand.aval.dtype), rows=rows)
        run = lambda arrays, *_: jaxprs.bind(equation, arrays, first)  # noqa: E731
        results = self._add(_Operation(run, [operand], [result], [operand.rows]))
        return results, equation.params | {"axes": (rows.axis,)}

    # Running.

    def _run(self, wanted: Sequence[_Value]) -> list[jax.Array]:
        needed, levels = set(wanted), dict[tuple[int, bool], list[_Operation]]()
        for operation in reversed(self._operations):
            has_effects = operation.equation and operation.equation.effects
            if has_effects or needed.intersection(operation.results):
                needed.update(operation.operands)
                key = operation.level, operation.cuts is not None
                levels.setdefault(key, []).append(operation)
        # What is read outside the pass that makes it.
        kept = set(wanted).union(
            value
            for key, operations in levels.items()
            for operation in operations
            for value in operation.operands
            if value.maker and (value.maker.level, value.maker.cuts is not None) != key
        )
        for (_, is_row_wise), operations in sorted(levels.items()):
            operations.reverse()
            if is_row_wise and _saves_memory(operations, kept):
                self._loop(operations, [x for op in operations for x in op.results if x in kept])
                continue
            for operation in operations:
                found = operation.run([value.array for value in operation.operands])
                for value, array in zip(operation.results, found, strict=True):
                    value.array = array
        return [value.array for value in wanted]

    def _loop(self, operations: Sequence[_Operation], kept: Sequence[_Value]) -> None:
        made = {value for operation in operations for value in operation.results}
        uses = [pair for op in operations for pair in zip(op.operands, op.cuts or (), strict=True)]
        taken = dict.fromkeys((value, cut) for value, cut in uses if value not in made)
        # A broadcast is made anew for each microbatch, from the small array behind it.
        spread = {(value, cut) for value, cut in taken if cut and _is_spread_along(value, cut)}
        fed = [(value, cut) for value, cut in taken if cut and (value, cut) not in spread]
        shared = {value: _wide_twin(value.array) for value, cut in taken if not cut}
        # Batch statistics go from one microbatch to the next. Other results without rows are the
        # same for each, and the last one's is kept.
        latest: dict[_Value, _Value] = {}
        for old, new in (pair for op in reversed(operations) for pair in op.updates.items()):
            latest[old] = latest.pop(new, new)
        carried = {new: old.array for old, new in latest.items()}
        by_rows = [value for value in kept if value.rows]
        unchanged = {x: jnp.zeros(x.aval.shape, x.aval.dtype) for x in kept if not x.rows}
        state = unchanged | carried

        def body(
            size: int, number: jax.Array, carry: list[jax.Array], parts: list[jax.Array]
        ) -> Any:
            before = dict(zip(state, carry, strict=True))
            arrays: dict[Any, Any] = {(value, None): twin() for value, twin in shared.items()}
            arrays |= {use: self._pinned(x, use[1]) for use, x in zip(fed, parts, strict=True)}
            arrays |= {use: self._spread(*use, size) for use in spread}
            for op in operations:
                given = [arrays[use] for use in zip(op.operands, op.cuts or (), strict=True)]
                for i, value in enumerate(op.operands):
                    if value in op.updates and value in latest:
                        given[i] = before[latest[value]]
                found = op.run(given, size, number)
                arrays |= {(x, x.rows): array for x, array in zip(op.results, found, strict=True)}
            after = [jnp.asarray(arrays[value, None], value.aval.dtype) for value in state]
            return after, [self._pinned(arrays[x, x.rows], x.rows) for x in by_rows]

        carry, results = scan_parts(
            body,
            list(state.values()),
            [(jnp.asarray(value.array), cut) for value, cut in fed],
            [value.rows for value in by_rows if value.rows],
            self._rows,
            self._count,
            [value in self._batch for value, _ in fed],
        )
        for value, array in zip((*state, *by_rows), (*carry, *results), strict=True):
            value.array = self._pinned(array, value.rows)
        self.held_bytes += trees.total_bytes([value.aval for value in by_rows])
        self.loops += 1

    def _pinned(self, array: jax.Array, where: RowAxis | None) -> jax.Array:
        return self._site.pin_rows(array) if where and where.axis == 0 else array

    def _spread(self, value: _Value, cut: RowAxis, size: int) -> jax.Array:
        assert value.maker and value.maker.equation
        equation, along = value.maker.equation, primitives.Dimension((None,), (cut.axis,))
        params = primitives.resized(equation, along, self._rows, size)
        return jaxprs.bind(equation, [value.maker.operands[0].array], params)[0]


def _is_plain_call(equation: JaxprEqn) -> bool:
    """Whether a call's body may stand in for it, and so be cut as any other code."""
    if equation.primitive.name == "custom_jvp_call":
        # From jax 0.12 on, a cross-entropy has this one. Its rule is its body's own derivative.
        return jaxprs.name_of(equation) == "_logsumexp_impl"
    return equation.primitive.name == "jit" and not equation.effects


def _is_spread_along(value: _Value, cut: RowAxis) -> bool:
    maker = value.maker
    if not (maker and maker.equation and maker.cuts is None):
        return False
    if maker.equation.primitive.name != "broadcast_in_dim":
        return False
    axes, shape = maker.equation.params["broadcast_dimensions"], maker.operands[0].aval.shape
    return dict(zip(axes, shape, strict=True)).get(cut.axis, 1) == 1


def _saves_memory(operations: Sequence[_Operation], kept: set[_Value]) -> bool:
    """Whether a pass has a call, or matmuls whose results outweigh what it has to keep anyway."""
    matmuls = [op for op in operations if op.equation and op.equation.primitive.name in MATMULS]
    passing = [x.aval for op in matmuls for x in op.results if x not in kept]
    left = [x.aval for op in operations for x in op.results if x in kept]
    return any(op.call for op in operations) or trees.total_bytes(passing) > trees.total_bytes(left)


def _wide_twin(array: jax.Array) -> Callable[[], jax.Array]:
    """A getter of `array` for use in a loop, whose gradients then accumulate in float32."""
    if not (isinstance(array, jax.core.Tracer) and array.dtype in (jnp.bfloat16, jnp.float16)):
        return lambda: array
    return functools.partial(_stand_in, jax.lax.stop_gradient(array), array.astype(jnp.float32))


@jax.custom_jvp
def _stand_in(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    """Returns `narrow`, and sends the gradient to `wide`, which is never read or kept."""
    return narrow


_stand_in.defjvp(lambda given, tangents: (given[0], tangents[1].astype(given[0].dtype)))
