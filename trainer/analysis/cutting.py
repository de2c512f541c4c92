"""The exact path under microbatches: the loss sees the whole batch, and the model's calls are cut.

Each call that is proven to keep rows apart runs a microbatch at a time. One that is not runs on
the whole batch, and the calls that it makes are tried in turn.
"""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from meshfit import trees
from meshfit.analysis import passes
from meshfit.analysis.independence import KEY, ROWS, SHARED, Cause, Fact, Kind, prove
from meshfit.errors import UsageError
from meshfit.model import interception
from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.policy import Findings, is_nnx_object
from meshfit.model.routing import Routing
from meshfit.model.site import Site
from meshfit.model.stacked import Stacked
from meshfit.step import jaxprs
from meshfit.step.microbatches import RowAxis, part_sizes
from meshfit.trees import Batch, PyTree

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Cutting:
    """Runs the user's code on a whole batch, with the work cut into `count` microbatches.

    Attributes:
        is_pipeline: Whether the devices are in stages. Then only a `Stack` and BatchNorm are cut.
        cuts_calls: False for code that cannot have its calls traced by themselves.
        held_bytes: What the last run held for the whole batch, from one pass to the next.
        loops: How many loops over the microbatches it had.
        causes: Why calls in it were not cut, by the class that was called.
        has_uncut_statistics: Whether a BatchNorm in it got an array without the batch's rows.
    """

    count: int
    training: bool
    is_pipeline: bool = False
    cuts_calls: bool = True
    held_bytes: int = 0
    loops: int = 0
    causes: dict[str, Cause] = dataclasses.field(default_factory=dict)
    has_uncut_statistics: bool = False

    def __call__(
        self, function: Callable[[Batch, policies.Cutter], T], batch: Batch, site: Site
    ) -> T:
        """Runs `function(batch, cutter)`, which must give the cutter to its `Policy`."""
        cutter = _Cutter(self, len(jax.tree.leaves(batch)[0]), site)
        self.held_bytes = self.loops = 0
        if self.is_pipeline:
            return function(batch, cutter)

        def outermost(batch: Batch) -> T:
            cutter.outermost = core.get_opaque_trace_state()
            return function(batch, cutter)

        trace, shapes = jax.make_jaxpr(outermost, return_shape=True)(batch)
        with cutter.passes() as run:
            results = run.run_trace(trace, jax.tree.leaves(batch))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Cutter:
    """The `policy.Cutter` of one trace. It cuts each module call that keeps rows apart."""

    def __init__(self, cutting: Cutting, rows: int, site: Site) -> None:
        self._cutting, self._rows, self._site = cutting, rows, site
        self.outermost: object = None  # The trace that `Passes` will be given.
        self._cause: Cause | None = None  # Why the innermost call so far runs whole.

    @contextlib.contextmanager
    def passes(self) -> Iterator[passes.Passes]:
        current = sites.current.value
        site = self._site.in_a_stage if current and current.parts is None else self._site
        yield (run := passes.Passes(self._rows, self._cutting.count, site))
        self._cutting.held_bytes += run.held_bytes
        self._cutting.loops += run.loops

    def call(self, function: Callable[..., T], arguments: PyTree, whole: Callable[[], T]) -> T:
        cutting, callee = self._cutting, arguments[0]
        if cutting.is_pipeline and isinstance(callee, Stacked):
            return self._through_stages(function, arguments, whole)
        is_wanted = not cutting.is_pipeline or (
            interception.has_statistics(callee) and not _holds_a_stack(callee)
        )
        arrays = [x for x in _leaves(arguments) if _is_array(x) and x.ndim]
        # The rows come first, or second in a time-major sequence.
        shapes = sorted(
            (axis, size)
            for x in arrays
            for axis, size in enumerate(x.shape[: 1 + (x.ndim > 2)])
            if size and size % self._rows == 0
        )
        if not (is_wanted and cutting.cuts_calls and shapes):
            return whole()
        axis, rows = shapes[0]
        call, each = _Call(function, arguments, rows, axis=axis), rows // self._rows
        parts = {size: size * each for size in part_sizes(self._rows, cutting.count)}
        if cause := call.prove(list(parts.values()), cutting.training):
            return self._uncut(callee, cause, whole)
        row_wise, operands = call.traced(parts)
        if core.get_opaque_trace_state() == self.outermost:
            return call.finish(passes.CALL.bind(*operands, call=row_wise))
        with self.passes() as run:
            return call.finish(run.run_call(row_wise, operands))

    def _uncut(self, callee: object, cause: Cause, whole: Callable[[], T]) -> T:
        self._cutting.causes.setdefault(getattr(callee, "__name__", type(callee).__name__), cause)
        outer, self._cause = self._cause, cause
        try:
            return whole()
        finally:
            self._cause = outer

    def _through_stages(
        self, function: Callable[..., T], arguments: PyTree, whole: Callable[[], T]
    ) -> T:
        """Sends a stack's rows through in as many parts as leave the result unchanged."""
        site, (stack, (x, *per_row), shared) = sites.current.value, _stack_arguments(arguments)
        if site.parts is None:  # It is inside another.
            return whole()
        rows, count = len(jax.tree.leaves(x)[0]), self._cutting.count
        width, cause = site.in_a_stage.shards, None
        if interception.has_statistics(stack):  # Its parts are the microbatches.
            parts = math.gcd(rows, count)
            each = rows // parts
            if self._cutting.training and parts < count:
                cause = Cause(f"{count} microbatches do not divide its {rows} rows")
        else:  # Any number is right, so a short batch takes only what its devices can fill.
            parts = min(count, -(-rows // width))
            each = -(-rows // (parts * width)) * width
        if parts > 1 and not cause:
            call = _Call(function, (stack, (x, *per_row), shared), rows, len(_leaves(shared)))
            cause = call.prove([each], self._cutting.training) or call.pipeline_fault()
        with sites.current(dataclasses.replace(site, parts=1 if cause else parts)):
            if cause:
                return self._uncut(stack, cause, whole)
            with policies.changed(cutter=None):
                return whole()

    def refuse_whole_statistics(self, layer: policies.Module, x: jax.Array) -> None:
        if not self._cutting.training:
            return
        if not any(n and n % self._rows == 0 for n in x.shape[:-1]):
            self._cutting.has_uncut_statistics = True
            return
        why = f"the call around it cannot be cut: {self._cause}. Mix the rows in the loss instead"
        if not self._cause:
            why = f"its input {x.shape} cannot be cut. Call it with the rows on the first axis"
        raise UsageError(
            f"With microbatches={self._cutting.count}, batch statistics are per microbatch, but a "
            f"{type(layer).__name__} would see the whole batch, since {why}, or set microbatches=1."
        )


class _Call:
    """One call of a module, as a pure function of the arrays in its arguments and modules."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: PyTree,
        rows: int,
        uncut: int = 0,
        axis: int = 0,
    ) -> None:
        """Arrays with `rows` along `axis` are to be cut, but for the last `uncut` of the leaves."""
        self._function, self._rows, self._axis = function, rows, axis
        self._given, self._structure = jax.tree.flatten(arguments, is_nnx_object)
        self._objects = {
            i: x
            for i, x in enumerate(self._given)
            if is_nnx_object(x) and not interception.is_closed_over(x)
        }
        arrays = {i: x for i, x in enumerate(self._given) if _is_array(x)}
        sized = (i for i, x in arrays.items() if x.shape[axis : axis + 1] == (rows,))
        self._by_rows = by_rows = {i for i in sized if i < len(self._given) - uncut}
        if axis:  # To all but the function itself, the rows come first.
            arrays |= {i: arrays[i].swapaxes(0, axis) for i in by_rows}
        # Other constants stay as they are, since the code may need their values.
        self._arrays = {
            i: x for i, x in arrays.items() if i in by_rows or isinstance(x, jax.core.Tracer)
        }
        self._graph, self._state = nnx.split(self._objects)
        state = nnx.to_flat_state(self._state)
        # For each array of the modules, its path and its variable.
        self._owners = [(path, x) for path, x in state for _ in jax.tree.leaves(x)]
        self._inputs = [*jax.tree.leaves([x for _, x in state]), *self._arrays.values()]
        self._has_rows = [*(False for _ in self._owners), *(i in by_rows for i in self._arrays)]

    def _pure(self, *inputs: jax.Array) -> list[jax.Array]:
        """Makes the call. Returns its result's arrays, then those of the variables it wrote."""
        flat, count = nnx.to_flat_state(self._state), len(self._owners)
        variables = jax.tree.unflatten(jax.tree.structure([x for _, x in flat]), inputs[:count])
        state = nnx.from_flat_state(zip((path for path, _ in flat), variables, strict=True))
        objects = nnx.merge(self._graph, state, copy=True)
        given = dict(enumerate(self._given)) | objects
        given |= dict(zip(self._arrays, inputs[count:], strict=True))
        if self._axis:
            given |= {i: given[i].swapaxes(0, self._axis) for i in self._by_rows}
        arguments = jax.tree.unflatten(self._structure, given.values())
        result = self._function(*arguments)
        structure: Any
        leaves, structure = jax.tree.flatten(arguments, is_nnx_object)
        self._edits_arguments = structure != self._structure or any(
            map(operator.is_not, leaves, given.values())
        )

        before = {path: list(map(id, jax.tree.leaves(x))) for path, x in nnx.to_flat_state(state)}
        self._written = {
            path: x
            for path, x in nnx.to_flat_state(nnx.state(objects))
            if list(map(id, jax.tree.leaves(x))) != before.get(path)
        }
        nnx.pop(objects, nnx.Intermediate)
        self._graph_after = nnx.graphdef(objects)
        self._result, self._result_structure = jax.tree.flatten(result, is_nnx_object)
        arrays = [x for x in self._result if isinstance(x, jax.Array)]
        return [*arrays, *jax.tree.leaves(list(self._written.values()))]

    def _trace(self, rows: int, is_trial: bool) -> core.ClosedJaxpr:
        shapes = [
            jax.typeof(x).update(shape=(rows, *x.shape[1:])) if has_rows else jax.typeof(x)
            for x, has_rows in zip(self._inputs, self._has_rows, strict=True)
        ]
        policy, site = policies.active.get(), sites.current.value
        assert policy
        own = rows if policy.rows == self._rows else policy.rows
        policy = dataclasses.replace(policy, cutter=None, rows=own)
        if is_trial:
            policy, site = dataclasses.replace(policy, findings=Findings()), sites.SKETCH
        with policy.applied(), sites.current(site):
            return jax.make_jaxpr(lambda *inputs: self._pure(*inputs))(*shapes)

    def prove(self, sizes: Sequence[int], training: bool) -> Cause | None:
        """Why the call cannot be made on parts with these numbers of rows, or None if it can."""
        traces, constants = dict[int, core.ClosedJaxpr](), []

        def trace(rows: int) -> core.ClosedJaxpr:
            if rows not in traces:
                traces[rows] = self._trace(rows, is_trial=True)
                constants.append([x for x in self._result if not isinstance(x, jax.Array)])
            return traces[rows]

        facts = [
            ROWS if has_rows else KEY if trees.is_key(jax.typeof(x)) else SHARED
            for x, has_rows in zip(self._inputs, self._has_rows, strict=True)
        ]
        for size in sizes:
            proof = prove(trace, self._rows, size, facts, training)
            if isinstance(proof, Cause):
                return proof
            self._facts, self._draws_rows = proof.facts, proof.draws_rows
            if cause := self._sort_results(jaxprs.copied_inputs(trace(self._rows))):
                return cause
        self._shapes = trace(self._rows).out_avals
        if any(
            x is not y and (_is_array(x) or is_nnx_object(x) or x != y)
            for each in constants
            for x, y in zip(constants[0], each, strict=True)
        ):
            return Cause("it returns something other than arrays")
        if self._edits_arguments:
            return Cause("it changes a list or a dict that it is given")
        start = nnx.merge(self._graph, self._state, copy=True)
        nnx.pop(start, nnx.Intermediate)
        return None if nnx.graphdef(start) == self._graph_after else Cause("it changes a module")

    def _sort_results(self, copies: Sequence[int | None]) -> Cause | None:
        """Finds which results are carried, and which only repeat an input."""
        written = [(path, x) for path, x in self._written.items() for _ in jax.tree.leaves(x)]
        self._result_owners = [*[None] * (len(self._facts) - len(written)), *written]
        # A variable may hold several arrays, as a quantised kernel does. They keep their order.
        inputs: dict[Any, list[int]] = {}
        for i, (path, _) in enumerate(self._owners):
            inputs.setdefault(path, []).append(i)
        self._carried, self._repeated = dict[int, int](), dict[int, int]()
        for i, (fact, owner) in enumerate(zip(self._facts, self._result_owners, strict=True)):
            source = inputs[owner[0]].pop(0) if owner and inputs.get(owner[0]) else None
            is_fixed = owner and isinstance(owner[1], nnx.Param | nnx.RngKey)
            if is_fixed and source is not None and copies[i] == source:
                self._repeated[i] = source  # Flax's transforms assign everything, changed or not.
            elif fact.kind is Kind.SHARED and fact.is_statistic:
                if source is None or isinstance(owner and owner[1], nnx.Intermediate):
                    return Cause("it returns a batch statistic")
                self._carried[i] = source
            elif fact.kind is Kind.SHARED and fact.is_random and self._draws_rows:
                return Cause("it returns a random value that all rows share")
            elif fact.kind not in (Kind.SHARED, Kind.ROWS):
                return fact.cause
        return None

    def pipeline_fault(self) -> Cause | None:
        """Why a pipeline cannot carry or join what this call writes, or None if it can."""
        for i, (fact, owner) in enumerate(zip(self._facts, self._result_owners, strict=True)):
            if owner is None:
                is_sound = fact == ROWS
            elif isinstance(owner[1], nnx.Intermediate):
                is_sound = fact.kind is Kind.ROWS and (
                    fact.axis == 1 or isinstance(owner[1], Routing)
                )
            else:
                # A random counter is meant to move on, so that each part draws anew.
                is_sound = i in self._carried | self._repeated or isinstance(owner[1], nnx.RngCount)
            if not is_sound:
                what = f"writes {trees.path_of(*owner[0][1:])}" if owner else "moves its rows"
                return Cause(f"a block {what}")
        return None

    def traced(self, sizes: dict[int, int]) -> tuple[passes.RowWiseCall, list[Any]]:
        """The proven call and its operands. `sizes` maps a microbatch's rows to the call's."""
        traces = {size: self._trace(rows, is_trial=False) for size, rows in sizes.items()}
        consts = {size: trace.consts for size, trace in traces.items()}
        operands = [*self._inputs, *(x for each in consts.values() for x in each)]
        kept = [i for i in range(len(self._facts)) if i not in self._repeated]
        count, draws_rows = len(self._inputs), self._draws_rows
        is_key = [
            not flag and trees.is_key(jax.typeof(x))
            for x, flag in zip(self._inputs, self._has_rows, strict=True)
        ]

        def run(size: int, number: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
            start = count + sum(len(each) for n, each in consts.items() if n > size)
            own = operands[start : start + len(consts[size])]
            inputs = [
                _folded(x, number) if flag and draws_rows else x
                for x, flag in zip(operands, is_key, strict=False)
            ]
            results = jax.core.eval_jaxpr(traces[size].jaxpr, own, *inputs)
            return [results[i] for i in kept]

        call = passes.RowWiseCall(
            run,
            [*self._has_rows, *[False] * (len(operands) - count)],
            [self._shapes[i] for i in kept],
            [_row_axis(self._facts[i]) for i in kept],
            {place: self._carried[i] for place, i in enumerate(kept) if i in self._carried},
            is_transposed=bool(self._axis),
        )
        return call, operands

    def finish(self, results: Sequence[jax.Array]) -> Any:
        """Writes the variables back to the caller's modules, and gives the call's result."""
        found = iter(results)
        arrays = iter(
            self._inputs[self._repeated[i]] if i in self._repeated else next(found)
            for i in range(len(self._facts))
        )
        leaves = [next(arrays) if isinstance(x, jax.Array) else x for x in self._result]
        written = [(p, jax.tree.map(lambda _: next(arrays), x)) for p, x in self._written.items()]
        nnx.update(self._objects, nnx.from_flat_state(written))
        return jax.tree.unflatten(self._result_structure, leaves)


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _leaves(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, is_nnx_object)


def _holds_a_stack(callee: nnx.Module) -> bool:
    return any(isinstance(module, Stacked) for _, module in nnx.iter_modules(callee))


def _stack_arguments(arguments: PyTree) -> Any:
    stack, args, shared = arguments
    shared = dict(shared)
    return stack, args or (shared.pop("x"),), shared


def _row_axis(fact: Fact) -> RowAxis | None:
    return fact.row_axis if fact.kind is Kind.ROWS else None


def _folded(keys: jax.Array, number: jax.Array) -> jax.Array:
    """Folds a microbatch's `number` into each of an array of random keys."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), number).reshape(keys.shape)
