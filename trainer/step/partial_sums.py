"""Rewrites a backward pass so that gradients cross devices once, and in float32.

A weight's gradient is a sum over rows. The compiler adds up the devices' shares as soon as each is
made: in 16 bits under mixed precision, and at every turn of a loop. Here each such sum is instead
taken in float32, and is left in *parts*, on a new first axis that is split over the devices. The
parts go through the linear operations that follow, and are added up as late as possible.

Any sum may be taken in parts along any of its axes. So the result is the same if this mistakes
another axis for the rows, and the forward pass, with its random draws, is not touched.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec

from meshfit import trees
from meshfit.model.site import Site
from meshfit.step import jaxprs

# Linear in all their operands, so that they can be applied to each part.
_LINEAR = (
    *("add", "add_any", "sub", "neg", "copy", "transpose", "reshape", "squeeze", "rev"),
    *("broadcast_in_dim", "slice", "pad", "concatenate", "stack", "convert_element_type"),
)
# What is done to a weight before its layer uses it. The parts are added up before these.
_ELEMENTWISE = ("mul", "div", "select_n")


class Spread(NamedTuple):
    """How a gradient is held, in counts of the first mesh axes that split the rows."""

    kept: int  # The devices along these each have a part. With none, there is no axis of parts.
    free: int  # Along these the gradient is not sharded, so parts would take no more memory.


_SUMMED = Spread(0, 0)
# None stands for an array that is not on its way to a gradient, and is left as it is.
Spreads = tuple[Spread | None, ...]
Shardings = Sequence[NamedSharding | None]


@dataclasses.dataclass(frozen=True)
class PartialSums:
    """For a backward pass at `site`, over `rows` rows."""

    site: Site
    rows: int

    @functools.cached_property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes that split the rows, as far as they do so evenly."""
        mesh = self.site.mesh
        wide = [axis for axis in self.site.batch_axes if mesh and mesh.shape[axis] > 1]
        sizes = itertools.accumulate((mesh.shape[x] for x in wide if mesh), lambda a, b: a * b)
        return tuple(axis for axis, size in zip(wide, sizes, strict=True) if self.rows % size == 0)

    def parts(self, kept: int) -> int:
        return math.prod(self.site.mesh.shape[x] for x in self.axes[:kept] if self.site.mesh)

    def free(self, spec: PartitionSpec) -> int:
        """The `Spread.free` of a gradient that is laid out so."""
        used = jax.tree.leaves(tuple(spec))
        return next((i for i, axis in enumerate(self.axes) if axis in used), len(self.axes))

    def _is_scattered(self, spec: PartitionSpec) -> bool:
        """Whether a gradient is sharded over devices that each compute a share of all of it."""
        mesh, names = self.site.mesh, {*self.site.batch_axes, self.site.axes.sequence.name}
        return any(mesh and x in names and mesh.shape[x] > 1 for x in jax.tree.leaves(tuple(spec)))

    def sharding(self, whole: NamedSharding, kept: int) -> NamedSharding:
        """That of the parts of an array with the sharding `whole`."""
        return whole.update(spec=PartitionSpec(self.axes[:kept], *whole.spec)) if kept else whole

    def run(
        self, body: jaxprs.AnyJaxpr, wanted: Spreads, *arguments: Array, shardings: Shardings = ()
    ) -> list[Array]:
        """The results of a jaxpr, held as `wanted`. Its arguments are held as `_inputs` says.

        The first results have `shardings`. Those that are sharded and ready are scattered before
        each loop, where the compiler would keep them whole, as a head's is, until it ends.
        """
        jaxpr, constants = jaxprs.opened(body)
        spreads = self._mark(jaxpr, wanted)
        values = dict(zip(map(id, jaxpr.invars), arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            values[id(variable)] = self._convert(value, None, spreads.get(id(variable)), variable)

        def read(atom: jaxprs.Atom, to: Spread | None) -> Array:
            if isinstance(atom, Literal):
                return self._convert(atom.val, None, to, atom)
            return self._convert(values[id(atom)], spreads.get(id(atom)), to, atom)

        unsent = {i: x for i, x in enumerate(shardings) if x and self._is_scattered(x.spec)}
        sent: dict[int, Array] = {}
        for equation in jaxpr.eqns:
            own = tuple(spreads.get(id(v)) for v in equation.outvars)
            step = self._step(equation, own)
            operands = list(map(read, equation.invars, step.takes))
            if equation.primitive.name == "scan":
                ready = {
                    i: jax.lax.with_sharding_constraint(
                        read(jaxpr.outvars[i], to), self.sharding(unsent.pop(i), to.kept)
                    )
                    for i, to in enumerate(wanted)
                    if to and i in unsent and id(jaxpr.outvars[i]) in values
                }
                if ready:
                    carry = jaxprs.scanned(equation)[0]
                    ready, operands[carry] = jax.lax.optimization_barrier((ready, operands[carry]))
                    sent |= ready
            with jaxprs.standing_for(equation):
                results = step.run(*operands)
            for out, x, old, new in zip(equation.outvars, results, step.gives, own, strict=True):
                values[id(out)] = self._convert(x, old, new, out)
        outputs = enumerate(zip(jaxpr.outvars, wanted, strict=True))
        return [sent[i] if i in sent else read(*output) for i, output in outputs]

    def call(
        self, body: jaxprs.AnyJaxpr, wanted: Spreads, *arguments: Array, shardings: Shardings = ()
    ) -> list[Array]:
        """`run`, for plain arguments."""
        variables, spreads = jaxprs.opened(body)[0].invars, self._inputs(body, wanted)
        held = map(self._convert, arguments, itertools.repeat(None), spreads, variables)
        return self.run(body, wanted, *held, shardings=shardings)

    # Which arrays are on their way to a gradient.

    @functools.cached_property
    def _mark(self) -> Callable[[Jaxpr, Spreads], dict[int, Spread]]:
        return functools.cache(self._find_marks)

    def _find_marks(self, jaxpr: Jaxpr, wanted: Spreads) -> dict[int, Spread]:
        """How each variable is to be held, by its id."""
        used = itertools.chain(jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns))
        uses, spreads = collections.Counter(map(id, used)), dict[int, Spread]()

        def mark(atoms: Sequence[jaxprs.Atom], asked: Spreads) -> None:
            for atom, spread in zip(atoms, asked, strict=True):
                if spread and not isinstance(atom, Literal) and _can_be_widened(atom):
                    spreads[id(atom)] = spread if uses[id(atom)] == 1 else _SUMMED

        mark(jaxpr.outvars, wanted)
        for equation in reversed(jaxpr.eqns):
            own = tuple(spreads.get(id(v)) for v in equation.outvars)
            if any(own) and equation.primitive.name in _ELEMENTWISE:
                mark(equation.invars, (_SUMMED,) * len(equation.invars))
            else:
                mark(equation.invars, self._step(equation, own).takes)
        return spreads

    def _inputs(self, body: jaxprs.AnyJaxpr, wanted: Spreads) -> Spreads:
        jaxpr = jaxprs.opened(body)[0]
        return tuple(map(self._mark(jaxpr, wanted).get, map(id, jaxpr.invars)))

    # One equation.

    def _step(self, equation: JaxprEqn, wanted: Spreads) -> "_Step":
        kind, operands = equation.primitive.name, len(equation.invars)
        if any(wanted):
            if kind in jaxprs.CALLS:
                return self._call(equation, wanted)
            if kind == "scan":
                return self._scan(equation, wanted)
            if kind == "cond":
                return self._cond(equation, wanted)
        if len(wanted) == 1 and (spread := wanted[0]):
            if kind == "sharding_constraint" and hasattr(equation.params["sharding"], "spec"):
                return self._constraint(equation, spread)
            is_real = all(map(_can_be_widened, equation.invars))
            summed = list(_summed_axes(equation))
            if is_real and (kind in _LINEAR or (kind == "reduce_sum" and not summed)):
                run = functools.partial(_widely, equation)
                return _Step((spread,) * operands, wanted, jax.vmap(run) if spread.kept else run)
            if summed:
                return self._sum(equation, spread, summed)
        plain = functools.partial(_bind, equation, equation.params)
        return _Step((None,) * operands, (None,) * len(wanted), plain)

    def _sum(self, equation: JaxprEqn, spread: Spread, summed: list[tuple[Any, ...]]) -> "_Step":
        """A sum that may be over the rows. `summed` has the choices of an axis in each operand."""
        last = jaxprs.aval(equation.invars[-1])
        is_convolution = equation.primitive.name == "conv_general_dilated"
        kept = self._convolution_parts(last.dtype, spread) if is_convolution else spread.kept
        even = [axes for axes in summed if last.shape[axes[-1]] % self.parts(kept) == 0]
        whole = functools.partial(_widely, equation)
        if self.site.device and self.site.device.platform == "cpu":
            whole = functools.partial(_with_wide_operands, equation)
        if not (kept and even):
            return _Step(
                tuple(_SUMMED if x is None else None for x in summed[0]), (_SUMMED,), whole
            )
        axes, gives = min(even, key=lambda x: last.shape[x[-1]] != self.rows), Spread(kept, kept)

        def on_each_device(*operands: Array) -> list[Array]:
            def own(*shares: Array) -> Array:
                return _bind(equation, equation.params, *shares)[0][None]

            specs = tuple(PartitionSpec(*[None] * axis, self.axes) for axis in axes)
            layouts: dict[str, Any] = {"in_specs": specs, "out_specs": PartitionSpec(self.axes)}
            return [jax.shard_map(own, mesh=self.site.mesh, check_vma=False, **layouts)(*operands)]

        def side_by_side(*operands: Array) -> list[Array]:
            opened = map(self._opened, operands, axes, itertools.repeat(kept))
            return [self._pinned(jax.vmap(whole, [x or 0 for x in axes])(*opened)[0], kept)]

        takes = tuple(gives if axis is None else None for axis in axes)  # A scatter adds to one.
        return _Step(takes, (gives,), on_each_device if is_convolution else side_by_side)

    def _convolution_parts(self, dtype: np.dtype, spread: Spread) -> int:
        """A part for each device, or none, since XLA cannot split every batch of convolutions.

        In 16 bits that is always of use: cuDNN gives no float32 result for such operands.
        """
        is_by_rows_alone = self.site.mesh and self.parts(len(self.axes)) == self.site.mesh.size
        return len(self.axes) if is_by_rows_alone and (spread.kept or dtype.itemsize < 4) else 0

    def _constraint(self, equation: JaxprEqn, wanted: Spread) -> "_Step":
        """A weight that was gathered has a whole gradient, so it may be in parts up to there."""
        spec = equation.params["sharding"].spec
        free = self.free(spec)
        spread = Spread(free, free)
        if any(entry is PartitionSpec.UNCONSTRAINED for entry in spec):
            spread = Spread(min(wanted.kept, free), min(wanted.free, free))

        def run(array: Array) -> list[Array]:
            if not spread.kept:
                return _widely(equation, array)
            return [self.site.constrain(array, self.axes[: spread.kept], *spec)]

        return _Step((spread,), (spread,), run)

    def _call(self, equation: JaxprEqn, wanted: Spreads) -> "_Step":
        (body,) = jaxprs.bodies(equation)
        inline = functools.partial(self.run, body, wanted)

        def checkpointed(*operands: Array) -> list[Array]:
            traced = jax.make_jaxpr(inline)(*operands)
            if traced.consts:
                return inline(*operands)
            return _bind(equation, equation.params | {"jaxpr": traced.jaxpr}, *operands)

        run = checkpointed if equation.primitive.name == "remat2" else inline
        return _Step(self._inputs(body, wanted), wanted, run)

    def _cond(self, equation: JaxprEqn, wanted: Spreads) -> "_Step":
        branches = [functools.partial(self.call, x, wanted) for x in equation.params["branches"]]
        run = lambda index, *operands: jax.lax.switch(index, branches, *operands)  # noqa: E731
        return _Step((None,) * len(equation.invars), wanted, run)

    def _scan(self, equation: JaxprEqn, wanted: Spreads) -> "_Step":
        """A loop. A gradient that it carries, and only adds to, stays in parts until it ends."""
        body, params = equation.params["jaxpr"], equation.params
        carry, first_x = jaxprs.scanned(equation)
        count, variables = first_x - carry.start, jaxprs.opened(body)[0].invars
        hoped = tuple(x and Spread(x.free, x.free) for x in wanted[:count])
        found = self._inputs(body, hoped + wanted[count:])[carry]
        pairs = zip(hoped, found, strict=True)
        carried = tuple(x if x and y and y.kept >= x.kept else None for x, y in pairs)
        gives = carried + wanted[count:]
        takes = (None,) * carry.start + carried + (None,) * (len(variables) - first_x)

        def run(*operands: Array) -> list[Array]:
            def turn(state: list[Array], xs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
                given = *operands[: carry.start], *state, *xs
                held = map(self._convert, given, takes, self._inputs(body, gives), variables)
                results = self.run(body, gives, *held)
                return results[:count], results[count:]

            options = {key: params[key] for key in ("length", "reverse", "unroll")}
            state, ys = jax.lax.scan(turn, list(operands[carry]), operands[first_x:], **options)
            stacked = zip(ys, gives[count:], strict=True)
            return state + [y.swapaxes(0, 1) if held and held.kept else y for y, held in stacked]

        if not any(gives):
            return self._step(equation, gives)
        return _Step(takes, gives, run)

    # Arrays in parts.

    def _convert(self, array: Any, old: Spread | None, new: Spread | None, atom: Any) -> Array:
        """The same sum, held as `new`."""
        if old is None and new is None:
            return array
        dtype = jaxprs.aval(atom).dtype
        array = jnp.asarray(array).astype(trees.wide(dtype))
        before, after = (x.kept if x else 0 for x in (old, new))
        if before > after:
            array = array.reshape(self.parts(after), -1, *array.shape[1:]).sum(1)
            array = self._pinned(array, after) if after else array[0]
        elif before < after:  # The new parts are zeros.
            held = array if before else array[None]
            held = jnp.repeat(held, step := self.parts(after) // len(held), 0)
            is_old = jax.lax.broadcasted_iota(jnp.int32, held.shape, 0) % step == 0
            array = self._pinned(jnp.where(is_old, held, 0), after)
        return array if new else array.astype(dtype)

    def _opened(self, array: Array, axis: int | None, kept: int) -> Array:
        """With an axis of parts split off from `axis`."""
        if axis is None:
            return array
        shape = *array.shape[:axis], self.parts(kept), -1, *array.shape[axis + 1 :]
        return self._pinned(array.reshape(shape), kept, axis)

    def _pinned(self, array: Array, kept: int, axis: int = 0) -> Array:
        free = PartitionSpec.UNCONSTRAINED
        spec = (self.axes[:kept] if i == axis else free for i in range(array.ndim))
        return self.site.constrain(array, *spec)


class _Step(NamedTuple):
    """How to run one equation: `run` takes and gives arrays that are held so."""

    takes: Spreads
    gives: Spreads
    run: Callable[..., Sequence[Array]]


def _can_be_widened(atom: jaxprs.Atom) -> bool:
    """Not FP8, whose rounding is meant."""
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _summed_axes(equation: JaxprEqn) -> Iterator[tuple[int | None, ...]]:
    """For each axis that an equation sums over, its place in each operand."""
    kind, params = equation.primitive.name, equation.params
    numbers: Any = params.get("dimension_numbers")
    if kind == "dot_general":
        yield from zip(*numbers[0], strict=True)
    elif kind == "reduce_sum":
        yield from ((i,) for i in params["axes"] if jaxprs.aval(equation.invars[0]).shape[i] > 1)
    elif kind == "conv_general_dilated" and params["feature_group_count"] == 1:
        yield numbers.lhs_spec[1], numbers.rhs_spec[1]
    elif kind == "scatter-add" and not numbers.operand_batching_dims:
        axes = range(jaxprs.aval(equation.invars[2]).ndim)
        rows = (axis for axis in axes if axis not in numbers.update_window_dims)
        yield from ((None, *pair) for pair in enumerate(rows))


def _bind(equation: JaxprEqn, params: dict[str, Any], *operands: Array) -> list[Array]:
    return jaxprs.apply(equation, operands, params)


def _widely(equation: JaxprEqn, *operands: Array) -> list[Array]:
    """An equation's result, computed in at least float32."""
    kind, dtype = equation.primitive.name, trees.wide(jaxprs.aval(equation.outvars[0]).dtype)
    if kind == "convert_element_type":
        return [operands[0].astype(dtype)]
    params = equation.params
    if kind in jaxprs.MATMULS:
        params = params | {"preferred_element_type": dtype}
    elif kind == "scatter-add":
        numbers, keys = (
            params["dimension_numbers"],
            ("indices_are_sorted", "unique_indices", "mode"),
        )
        start, indices, updates = operands
        options = {key: params[key] for key in keys}
        return [jax.lax.scatter_add(start, indices, updates.astype(dtype), numbers, **options)]
    else:
        operands = tuple(x.astype(dtype) for x in operands)
    return [x.astype(dtype) for x in _bind(equation, params, *operands)]


def _with_wide_operands(equation: JaxprEqn, *operands: Array) -> list[Array]:
    """`_widely`, for a CPU, which has no float32 product of 16-bit operands in some shapes."""
    if equation.primitive.name == "dot_general":
        operands = tuple(x.astype(trees.wide(x.dtype)) for x in operands)
    return _widely(equation, *operands)
