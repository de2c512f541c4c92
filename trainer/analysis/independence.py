"""Proves that a function treats the rows of a batch independently, from two traces of it.

One trace has the whole batch, and the other the rows that a device or a microbatch would have.
They are read side by side, and each array gets a `Fact` about how it depends on the rows. Whatever
differs between the two, or goes through a primitive that is not known to be safe, is `MIXED`.
"""

import dataclasses
import enum
import functools
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.typing import ArrayLike

from meshfit import trees
from meshfit.analysis import primitives
from meshfit.model.policy import BATCH_NORM
from meshfit.step import jaxprs
from meshfit.step.jaxprs import AnyJaxpr, Atom
from meshfit.step.microbatches import RowAxis
from meshfit.units import plural


class Kind(enum.Enum):
    """The ways in which an array can depend on the rows of a batch."""

    SHARED = enum.auto()  # The same for any part of the batch, as a weight is.
    ROWS = enum.auto()  # Each row of it follows from that row of the batch.
    SUM = enum.auto()  # The whole batch's value is the sum of its parts'.
    MEAN = enum.auto()  # The whole batch's value is the mean of its parts'.
    MIXED = enum.auto()  # Nothing is proven.


class Cause(NamedTuple):
    """Why something is not proven: what happens, and in which line of the user's code."""

    what: str
    equations: tuple[JaxprEqn, ...] = ()  # The calls that lead to it, from the outermost.

    def __str__(self) -> str:
        line = jaxprs.users_line(self.equations)
        return f"{self.what}, at {line}" if line else self.what


@dataclasses.dataclass(frozen=True)
class Fact:
    """What is proven about one array of a trace."""

    kind: Kind
    axis: int = 0  # Of ROWS.
    inner: int | None = 1  # As in `RowAxis`. None if the array is constant along that axis.
    is_zero: bool = False
    is_count: bool = False  # A SUM that is a multiple of the number of rows.
    # What a SHARED value was computed from: the step's key, a batch statistic, an FP8 scale.
    is_random: bool = False
    is_statistic: bool = False
    is_scale: bool = False
    cause: Cause | None = dataclasses.field(default=None, compare=False)

    @property
    def row_axis(self) -> RowAxis:
        return RowAxis(self.axis, self.inner or 1)

    @property
    def adds_up(self) -> bool:
        return self.kind is Kind.SUM or self.is_zero


SHARED, ROWS, KEY = Fact(Kind.SHARED), Fact(Kind.ROWS), Fact(Kind.SHARED, is_random=True)
# They give one result for each operand, unchanged.
_PASSING = ("optimization_barrier", "device_put")
_CALLS = (*jaxprs.CALLS, "checkpoint", "custom_vmap_call")
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
# Linear in all of their operands together, and in each operand by itself.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "concatenate", "stack", "unstack", "split", "slice", "rev"),
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "reduce_sum", "copy", "name"),
    *("stop_gradient", "sharding_constraint", "convert_element_type", "pad", "real", "imag"),
}
_PRODUCTS = ("mul", "dot_general")
_COUNTED = "a constant depends on the number of rows"


class Proof:
    """Derives a `Fact` for each result from two traces. Both `sizes` must be at least 2 rows.

    Attributes:
        facts: One for each result.
        draws_rows: Whether it draws a random number for each row from a shared key.
        is_mappable: Whether BatchNorm can get its statistics by averaging those of the devices.
        effect: Its first side effect, if it has any.
    """

    def __init__(
        self,
        traces: tuple[ClosedJaxpr, ClosedJaxpr],
        sizes: tuple[int, int],
        inputs: Sequence[Fact],
        training: bool,
    ) -> None:
        self._rows, self._fewer = sizes
        self._checks_derivatives = self._trusts_batch_norm = training
        self.draws_rows, self.is_mappable = False, True
        self.effect: Cause | None = None
        self._calls: tuple[JaxprEqn, ...] = ()
        self.facts = self._run(*traces, inputs)

    def _mixed(self, what: str) -> Fact:
        return Fact(Kind.MIXED, cause=Cause(what, self._calls))

    def _run(self, whole: AnyJaxpr, part: AnyJaxpr, inputs: Sequence[Fact]) -> list[Fact]:
        (whole, consts), (part, other_consts) = jaxprs.opened(whole), jaxprs.opened(part)
        if not _is_alike(whole, part):
            pairs = zip(whole.eqns, part.eqns, strict=False)
            differing = [a for a, b in pairs if a.primitive is not b.primitive][:1]
            cause = Cause("the code depends on the number of rows", (*self._calls, *differing))
            return [Fact(Kind.MIXED, cause=cause)] * len(whole.outvars)
        # By the pair of variables, so that both traces must use their values in the same way.
        known = dict(zip(map(_ids, whole.invars, part.invars), inputs, strict=True))
        for u, v, x, y in zip(whole.constvars, part.constvars, consts, other_consts, strict=True):
            known[_ids(u, v)] = self._constant(x, y)

        def read(a: Atom, b: Atom) -> Fact:
            if isinstance(a, core.Literal) and isinstance(b, core.Literal):
                return self._constant(a.val, b.val)
            return known.get(_ids(a, b)) or self._mixed("the code depends on the number of rows")

        outer = self._calls
        for a, b in zip(whole.eqns, part.eqns, strict=True):
            self._calls = (*outer, a)
            results = self._apply(a, b, list(map(read, a.invars, b.invars)))
            known.update(zip(map(_ids, a.outvars, b.outvars), results, strict=True))
        self._calls = outer
        return list(map(read, whole.outvars, part.outvars))

    def _constant(self, whole: ArrayLike, part: ArrayLike) -> Fact:
        is_small = np.shape(whole) == np.shape(part) == ()
        if whole is part and not is_small:
            return SHARED
        has_key = any(isinstance(x, jax.Array) and trees.is_key(x) for x in (whole, part))
        if has_key or any(isinstance(x, jax.core.Tracer) for x in (whole, part)):
            return SHARED if whole is part else self._mixed(_COUNTED)
        whole, part = np.asarray(whole), np.asarray(part)
        if whole.shape == part.shape and whole.tobytes() == part.tobytes():
            return Fact(Kind.SHARED, is_zero=not whole.any())
        if is_small and whole.item() * self._fewer == part.item() * self._rows:
            return Fact(Kind.SUM, is_count=True, cause=Cause(_COUNTED, self._calls))
        return self._mixed(_COUNTED)

    def _apply(self, whole: JaxprEqn, part: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        name, count = whole.primitive.name, len(whole.outvars)
        if name in _PASSING:
            return operands
        if name in (*_CALLS, *_CUSTOM):
            results = self._run(jaxprs.bodies(whole)[0], jaxprs.bodies(part)[0], operands)
            fault = name in _CUSTOM and self._derivative_fault(whole, part, operands, results)
            return [fault] * count if fault else results
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(whole, part, operands)
        if whole.effects:  # Each device and each microbatch would have it, for its own rows.
            what = (
                "it prints, once a step" if name in jaxprs.PRINTS else f"{name} has a side effect"
            )
            self.effect = self.effect or Cause(what, self._calls)
            return [self._mixed(what)] * count
        kinds = {fact.kind for fact in operands}
        if Kind.MIXED in kinds:
            # A mean has both a sum and a count. The sum is the one that a user will know.
            blamed = sorted(operands, key=lambda fact: fact.kind is not Kind.MIXED)
            known = (fact for fact in blamed if fact.cause and fact.cause.what != _COUNTED)
            return [self._blamed(next(known, blamed[0]))] * count
        if Kind.ROWS in kinds:
            return self._on_rows(whole, part, operands)
        if kinds - {Kind.SHARED}:
            is_same = _same_params(whole.params, part.params)
            return [self._on_sums(whole, operands) if is_same else self._mixed(_COUNTED)] * count
        return [self._on_shared(whole, part, operands)] * count

    def _blamed(self, fact: Fact) -> Fact:
        """A MIXED fact with the cause of `fact`. A constant is blamed at the line of its use."""
        assert fact.cause
        is_constant = fact.cause.what == _COUNTED and not jaxprs.users_line(fact.cause.equations)
        return self._mixed(_COUNTED) if is_constant else Fact(Kind.MIXED, cause=fact.cause)

    def _on_shared(self, whole: JaxprEqn, part: JaxprEqn, operands: list[Fact]) -> Fact:
        name = whole.primitive.name
        is_zero = name in _LINEAR and all(fact.is_zero for fact in operands)
        if _same_params(whole.params, part.params):
            return dataclasses.replace(_shared(operands), is_zero=is_zero)
        is_draw = name in ("random_bits", "random_split")
        if not (is_draw or name in ("broadcast_in_dim", "iota")):
            return self._mixed(_COUNTED)
        shape, other = jaxprs.aval(whole.outvars[0]).shape, jaxprs.aval(part.outvars[0]).shape
        axis = self._row_axis_of(shape, other)
        if axis is None or not _same_params(whole.params, part.params, but="shape"):
            return self._mixed("an array pairs rows with each other")
        if name == "iota" and whole.params["dimension"] == axis:
            return self._mixed("it numbers the rows")
        if is_draw and not operands[0].is_random:
            return self._mixed("it draws for each row from a key that is not from ctx.rngs")
        self.draws_rows |= is_draw
        return Fact(Kind.ROWS, axis, 1 if shape[axis] == self._rows else None, is_zero)

    def _row_axis_of(self, whole: tuple[int, ...], part: tuple[int, ...]) -> int | None:
        """The one axis that grows in proportion to the rows, if all others are the same."""
        axes = [i for i, (a, b) in enumerate(zip(whole, part, strict=False)) if a != b]
        if len(whole) != len(part) or len(axes) != 1 or whole[axes[0]] % self._rows:
            return None
        return axes[0] if whole[axes[0]] * self._fewer == part[axes[0]] * self._rows else None

    def _on_rows(self, whole: JaxprEqn, part: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        name, count = whole.primitive.name, len(whole.outvars)
        by_rows = [i for i, fact in enumerate(operands) if fact.kind is Kind.ROWS]
        first = next((i for i in by_rows if operands[i].inner), by_rows[0])
        where = operands[first].row_axis
        if operands[first].inner is None and name == "reshape":  # Any reading of it is right.
            size = jaxprs.aval(whole.invars[0]).shape[where.axis]
            where = RowAxis(where.axis, size // self._rows)
        passage = primitives.follow(whole, first, where, self._rows)
        if passage is None:
            is_known = name in primitives.RULES or name == "reshape"
            return [self._mixed(f"{name} {'mixes' if is_known else 'may mix'} rows")] * count
        dimension = passage.dimension
        for i, (fact, axis) in enumerate(zip(operands, dimension.operands, strict=True)):
            if name == "scatter-add" and i == 0 and dimension.is_summed:
                is_sound = fact.adds_up and fact.kind is not Kind.ROWS
            elif fact.kind is Kind.ROWS:
                is_sound = fact.axis == axis and fact.inner in (None, where.inner)
            elif fact.kind is Kind.SHARED:
                is_sound = axis is None
            else:
                return [self._blamed(fact)] * count
            if not is_sound:
                return [self._mixed(f"{name} mixes rows")] * count
        expected = primitives.resized(whole, dimension, self._rows, self._fewer)
        if not _same_params(expected, part.params):
            return [self._mixed(_COUNTED)] * count
        if dimension.is_summed:
            return [Fact(Kind.SUM, cause=Cause(f"{name} sums over rows", self._calls))] * count
        if name == "reduce_sum" and self._is_in_batch_norm():  # Under the user's own vmap.
            self.is_mappable = False
        is_constant = operands[first].inner is None and name != "reshape"
        inner = None if is_constant else passage.results_inner
        return [Fact(Kind.ROWS, axis or 0, inner) for axis in dimension.results]

    def _on_sums(self, equation: JaxprEqn, operands: list[Fact]) -> Fact:
        """The fact for an operation on sums or means of rows. Only linear ones preserve them."""
        name = equation.primitive.name
        pooled = [fact for fact in operands if fact.kind is not Kind.SHARED]
        first = next((fact for fact in pooled if not fact.is_count), pooled[0])
        dtype = jaxprs.aval(equation.outvars[0]).dtype
        if name in ("div", "convert_element_type") and not jnp.issubdtype(dtype, jnp.inexact):
            is_widened = name != "div" and np.can_cast(jaxprs.aval(equation.invars[0]).dtype, dtype)
            return first if is_widened else self._blamed(first)
        is_per_count = name == "div" and operands[0].kind is Kind.SHARED and operands[1].is_count
        if is_per_count and self._is_in_batch_norm():  # As an unbiased variance needs.
            self.is_mappable = False  # A device would count only its own rows.
            return dataclasses.replace(_shared(operands[:1]), is_statistic=True)
        if name == "div" and [fact.kind for fact in operands] == [Kind.SUM, Kind.SUM]:
            if self._is_in_batch_norm():
                self.is_mappable &= operands[1].is_count  # A mask leaves devices unequal counts.
                return Fact(Kind.SHARED, is_statistic=True)
            if operands[1].is_count:
                return Fact(Kind.MEAN, cause=first.cause)
        if name in _LINEAR:
            if all(fact.adds_up for fact in operands):
                is_count = all(fact.is_count for fact in pooled)
                return Fact(Kind.SUM, is_count=is_count, cause=first.cause)
            if all(fact.kind is Kind.MEAN for fact in pooled):
                return first
        is_scaled = name in _PRODUCTS or (name == "div" and operands[0] is first)
        if is_scaled and len(pooled) == 1:
            return first
        if name == "mul" and first.kind is Kind.MEAN and any(fact.is_count for fact in pooled):
            return Fact(Kind.SUM, cause=first.cause)
        return self._blamed(first)

    def _is_in_batch_norm(self) -> bool:
        scopes = (str(equation.source_info.name_stack) for equation in self._calls)
        return self._trusts_batch_norm and any(BATCH_NORM in scope for scope in scopes)

    def _either(self, a: Fact, b: Fact) -> Fact:
        """What is known of a value that is one of two."""
        if Kind.MIXED in (a.kind, b.kind):
            return a if a.kind is Kind.MIXED else b
        if a.kind is b.kind is Kind.SHARED:
            return dataclasses.replace(_shared([a, b]), is_zero=a.is_zero and b.is_zero)
        if a.kind is b.kind is Kind.ROWS and a.axis == b.axis:
            if a.inner == b.inner or None in (a.inner, b.inner):
                return Fact(Kind.ROWS, a.axis, a.inner or b.inner)
        elif a.kind is not Kind.ROWS and a.adds_up and b.adds_up:
            return Fact(Kind.SUM, cause=a.cause or b.cause)
        elif {a.kind, b.kind} <= {Kind.MEAN, Kind.SHARED}:
            return Fact(Kind.MEAN, cause=a.cause or b.cause)
        cause = a.cause or b.cause or Cause("a loop or branch mixes rows", self._calls)
        return Fact(Kind.MIXED, cause=cause)

    def _decided_by(self, condition: Fact, results: Sequence[Fact]) -> list[Fact]:
        if condition.kind is not Kind.SHARED:
            return [self._blamed(condition)] * len(results)
        return [self._either(x, condition) if x.kind is Kind.SHARED else x for x in results]

    def _cond(self, whole: JaxprEqn, part: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        pairs = zip(whole.params["branches"], part.params["branches"], strict=True)
        branches = [self._run(a, b, operands[1:]) for a, b in pairs]
        results = [functools.reduce(self._either, each) for each in zip(*branches, strict=True)]
        return self._decided_by(operands[0], results)

    def _loop(
        self, whole: AnyJaxpr, part: AnyJaxpr, inputs: list[Fact], carry: slice
    ) -> list[Fact]:
        """The facts of a loop's results, from reading its body until the carry's stop changing."""
        while True:
            results = self._run(whole, part, inputs)
            joined = list(map(self._either, inputs[carry], results))
            if joined == inputs[carry]:
                return [*joined, *results[len(joined) :]]
            inputs[carry] = joined

    def _while(self, whole: JaxprEqn, part: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        a, b = whole.params, part.params
        own, inputs = operands[: a["cond_nconsts"]], operands[a["cond_nconsts"] :]
        results = self._loop(
            a["body_jaxpr"], b["body_jaxpr"], inputs, slice(a["body_nconsts"], None)
        )
        (condition,) = self._run(a["cond_jaxpr"], b["cond_jaxpr"], [*own, *results])
        if condition.kind is Kind.ROWS:  # Under vmap, each row takes its own number of turns.
            condition = self._mixed("a while loop waits for all rows")
        return self._decided_by(condition, results)

    def _scan(self, whole: JaxprEqn, part: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        bodies = whole.params["jaxpr"], part.params["jaxpr"]
        carry, first_stacked = jaxprs.scanned(whole)
        carried, stacked = carry.stop - carry.start, operands[first_stacked:]
        if whole.params["length"] != part.params["length"]:  # As lax.map over the rows is.
            is_a_map = not carried and all(fact == ROWS for fact in stacked)
            if is_a_map and all(fact.kind is Kind.SHARED for fact in operands[:first_stacked]):
                results = self._run(*bodies, [SHARED] * len(operands))
                if all(fact.kind is Kind.SHARED for fact in results):
                    return [ROWS] * len(results)
            mixed = [fact for fact in operands if fact.kind is Kind.MIXED]
            return (mixed or [self._mixed("a loop runs over the rows")])[:1] * len(whole.outvars)
        inputs = [*operands[:first_stacked], *(_moved(fact, -1) for fact in stacked)]
        results = self._loop(*bodies, inputs, carry)
        return [*results[:carried], *(_moved(fact, 1) for fact in results[carried:])]

    def _derivative_fault(
        self, whole: JaxprEqn, part: JaxprEqn, operands: list[Fact], results: list[Fact]
    ) -> Fact | None:
        """MIXED, unless a custom derivative keeps rows' cotangents apart and sums the weights'."""
        if not self._checks_derivatives or any(x.kind is Kind.MIXED for x in results):
            return None
        if pooled := [x for x in (*operands, *results) if x.kind not in (Kind.ROWS, Kind.SHARED)]:
            return self._blamed(pooled[0])
        try:
            (a, given, found), (b, _, _) = jaxprs.pullback(whole), jaxprs.pullback(part)
        except Exception:  # Nothing is known of a rule that cannot be traced.
            return self._mixed("a custom derivative cannot be traced")
        a_sum = Fact(Kind.SUM, cause=Cause("a custom derivative is not linear", self._calls))

        def cotangent(fact: Fact) -> Fact:
            return Fact(Kind.ROWS, fact.axis, fact.inner) if fact.kind is Kind.ROWS else a_sum

        self._checks_derivatives = False  # A rule may call its own function again.
        pulled = self._run(a, b, [*operands, *(cotangent(results[i]) for i in given)])
        self._checks_derivatives = True
        for i, fact in zip(found, pulled, strict=True):
            wanted = cotangent(operands[i])
            if not (operands[i].is_scale or self._either(fact, wanted).kind is wanted.kind):
                return self._mixed("a custom derivative mixes rows")
        return None


def prove(
    trace: Callable[[int], ClosedJaxpr],
    rows: int,
    fewer: int,
    inputs: Sequence[Fact],
    training: bool,
) -> Proof | Cause:
    """What is known of a function's results, if it is given `fewer` rows in place of `rows`.

    `trace` traces it with any number of rows, and `inputs` has a fact for each of its inputs.
    """
    beside, traces = fewer if fewer > 1 else 2 if rows > 2 else 3, {}
    for size in dict.fromkeys((rows, beside, fewer)):
        try:
            traces[size] = trace(size)
        except Exception as error:  # The user's code may raise anything, and owes us no other size.
            text = textwrap.shorten(str(error).partition("\n")[0], 160, placeholder=" ...")
            return Cause(f"it fails on {plural(size, 'row')} ({type(error).__name__}: {text})")
    if fewer == 1 and not _does_the_same_on_one_row(traces[2], traces[1]):
        return Cause("a device would get one row at a time, and the code takes another form on one")
    proof = Proof((traces[rows], traces[beside]), (rows, beside), inputs, training)
    return proof.effect or proof


def _ids(whole: object, part: object) -> tuple[int, int]:
    return id(whole), id(part)


def _shared(sources: Sequence[Fact]) -> Fact:
    return Fact(
        Kind.SHARED,
        is_random=any(fact.is_random for fact in sources),
        is_statistic=any(fact.is_statistic for fact in sources),
        is_scale=any(fact.is_scale for fact in sources),
    )


def _moved(fact: Fact, by: int) -> Fact:
    return dataclasses.replace(fact, axis=fact.axis + by) if fact.kind is Kind.ROWS else fact


def _is_alike(whole: core.Jaxpr, part: core.Jaxpr) -> bool:
    def outline(jaxpr: core.Jaxpr) -> Any:
        equations = [(e.primitive, len(e.invars), len(e.outvars)) for e in jaxpr.eqns]
        return len(jaxpr.constvars), len(jaxpr.invars), len(jaxpr.outvars), equations

    return outline(whole) == outline(part)


def _same_params(a: Mapping[str, Any], b: Mapping[str, Any], but: str = "") -> bool:
    # A scatter's function follows from its primitive, and a sharding changes no value.
    keys = a.keys() - {but, "update_jaxpr", "sharding", "out_sharding"}
    pairs = ((a[key], b[key]) for key in keys)
    return a.keys() == b.keys() and all(x == y or (x != x and y != y) for x, y in pairs)  # NaN.


_ONLY_SHAPES = {"reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "split", "copy"}


def _does_the_same_on_one_row(two_rows: ClosedJaxpr, one_row: ClosedJaxpr) -> bool:
    """Whether a trace with one row has the arithmetic of one with two.

    JAX drops and adds axes of size 1 freely, so these two cannot be read side by side.
    """

    def arithmetic(jaxpr: ClosedJaxpr) -> Iterator[tuple[Any, list[Any]]]:
        for equation in jaxprs.walk(jaxpr):
            if equation.primitive.name not in _ONLY_SHAPES and not jaxprs.bodies(equation):
                literals = [v.val for v in equation.invars if isinstance(v, core.Literal)]
                numbers = [np.nan_to_num(x).item() for x in literals if not np.ndim(x)]
                sizes = [math.prod(jaxprs.aval(v).shape) for v in equation.outvars]
                along = [equation.params.get(key) for key in ("axes", "axis", "dimension")]
                yield (equation.primitive, along, len(numbers)), [*sizes, *numbers]

    many, one = list(arithmetic(two_rows)), list(arithmetic(one_row))
    return [a for a, _ in many] == [b for b, _ in one] and all(
        x in (y, 2 * y)
        for (_, a), (_, b) in zip(many, one, strict=True)
        for x, y in zip(a, b, strict=True)
    )
