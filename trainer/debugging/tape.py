"""A traced step as a *tape*: its operations in order, with calls inlined and arrays numbered.

The devices run the tape and record what each operation gave. The host then goes along the same
tape to read those records.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from meshfit.debugging.sources import Source, Sources
from meshfit.step import jaxprs
from meshfit.step.microbatches import Turns

_INLINED = (*jaxprs.CALLS, "custom_jvp_call", "custom_vjp_call")
Shape = tuple[int, ...]


class Place(NamedTuple):
    """Where in the step an equation is."""

    rows: int  # How many of the batch's rows the code there works on at once.
    stages: int = 1  # In a pipeline, arrays have an axis for these.
    source: Source | None = None  # None for meshfit's own work, such as adding up gradients.
    scopes: str = ""

    @property
    def is_recomputed(self) -> bool:
        return jaxprs.RECOMPUTED in self.scopes

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.scopes and not self.is_recomputed


class Rows(NamedTuple):
    """Where an array has the batch's rows. A reshape may have merged them with other axes."""

    axis: int | None  # None where the code sees a single row.
    outer: int = 1  # How many batches the axis holds, one after another.
    is_sure: bool = False  # A merged axis may have been sorted, as for a mixture of experts.


@dataclasses.dataclass(eq=False)
class Operation:
    equation: JaxprEqn | None  # None for the barrier before a recomputation.
    place: Place
    inputs: list[int]
    outputs: list[int]

    @property
    def kind(self) -> str:
        return self.equation.primitive.name if self.equation else "optimization_barrier"


@dataclasses.dataclass(eq=False)
class Body:
    """The inside of a loop or of a branch. It may also read the arrays around it."""

    inputs: list[int]
    nodes: list["Node"]
    outputs: list[int]


@dataclasses.dataclass(eq=False)
class Loop:
    """A scan. Its inputs and its outputs begin with the `carried` ones, and so do its body's."""

    equation: JaxprEqn
    source: Source | None
    turns: Turns | None
    carried: int
    inputs: list[int]
    body: Body
    outputs: list[int]


@dataclasses.dataclass(eq=False)
class Choice:
    index: int
    branches: list[Body]
    outputs: list[int]


Node = Operation | Loop | Choice


class Tape:
    """The tape of a jaxpr, which works on `rows` rows, in `accumulates` microbatches.

    Attributes:
        types: The shape and dtype of each array, by its number.
        constants: The values of those that are known beforehand.
        rows: Where the batch's rows are, in those that have them. `find_rows` fills it.
    """

    def __init__(self, traced: ClosedJaxpr, sources: Sources, rows: int, accumulates: int) -> None:
        self.types: list[jax.core.ShapedArray] = []
        self.constants: dict[int, Any] = {}
        self.rows: dict[int, Rows] = {}
        self._sources, self._accumulates = sources, accumulates
        jaxpr = jaxprs.without_dead_code(traced.jaxpr)
        constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
        closed = ClosedJaxpr(jaxpr, [constants[v] for v in jaxpr.constvars])
        self.body = self._body(closed, [], Place(rows))

    def _new(self, atoms: Sequence[jaxprs.Atom]) -> list[int]:
        self.types += map(jaxprs.aval, atoms)
        return list(range(len(self.types) - len(atoms), len(self.types)))

    def _body(self, body: jaxprs.AnyJaxpr, given: list[int], place: Place) -> Body:
        """`given` has the numbers of the first inputs. The others get new ones."""
        jaxpr, constants = jaxprs.opened(body)
        inputs, nodes = self._new(jaxpr.invars[len(given) :]), list[Node]()
        known = dict(zip(map(id, jaxpr.invars), given + inputs, strict=True))
        known.update(zip(map(id, jaxpr.constvars), self._new(jaxpr.constvars), strict=True))
        self.constants.update(zip((known[id(v)] for v in jaxpr.constvars), constants, strict=True))

        def read(atom: jaxprs.Atom) -> int:
            if not isinstance(atom, Literal):
                return known[id(atom)]
            (number,) = self._new([atom])
            self.constants[number] = atom.val
            return number

        for equation in jaxpr.eqns:
            scopes = str(equation.source_info.name_stack)
            source = self._sources.of(scopes) or place.source
            own = place._replace(source=source, scopes=f"{place.scopes}/{scopes}")
            outputs = self._add(nodes, equation, list(map(read, equation.invars)), own)
            known.update(zip(map(id, equation.outvars), outputs, strict=True))
        return Body(inputs, nodes, list(map(read, jaxpr.outvars)))

    def _add(
        self, nodes: list[Node], equation: JaxprEqn, inputs: list[int], place: Place
    ) -> list[int]:
        """Adds an equation to `nodes`, and gives the numbers of its results."""
        kind, params = equation.primitive.name, equation.params
        if kind in _INLINED:
            if params.get("differentiated") and params["prevent_cse"]:
                nodes.append(barrier := Operation(None, place, inputs, self._new(equation.invars)))
                inputs = barrier.outputs
            inlined = self._body(jaxprs.bodies(equation)[0], inputs, place)
            nodes += inlined.nodes
            return inlined.outputs
        outputs = self._new(equation.outvars)
        if kind == "cond":
            branches = [self._body(x, inputs[1:], place) for x in params["branches"]]
            nodes.append(Choice(inputs[0], branches, outputs))
        elif kind == "scan":
            nodes.append(self._loop(equation, inputs, outputs, place))
        else:
            nodes.append(Operation(equation, place, inputs, outputs))
        return outputs

    def _loop(self, scan: JaxprEqn, inputs: list[int], outputs: list[int], place: Place) -> Loop:
        carry, count = jaxprs.scanned(scan)[0], self._accumulates
        source = place.source if place.source and place.source.operation == "scan" else None
        turns = source.turns if source else None
        if place.source is None and scan.params["length"] == count > 1:
            turns = Turns(count, place.rows // count)
        if turns:
            place = place._replace(rows=turns.size, stages=turns.stages)
        body = self._body(scan.params["jaxpr"], inputs[: carry.start], place)
        carried = carry.stop - carry.start
        return Loop(scan, source, turns, carried, inputs[carry.start :], body, outputs)

    def find_rows(self, larger: "Tape | None") -> None:
        """Finds the rows in each array: on the axis that is longer in a tape for a `larger` batch.

        Where there is nothing to compare with, an axis that is as long as the rows may be them.
        """
        shapes = {key: larger.types[x].shape for key, _, x in larger._arrays()} if larger else {}
        outer: dict[int, int] = collections.defaultdict(lambda: 1)  # By the length of the axis.
        for key, operation, number in self._arrays():
            shape, rows = self.types[number].shape, operation.place.rows
            if key in shapes:
                pairs = enumerate(zip(shape, shapes[key], strict=True))
                axes = [i for i, (own, other) in pairs if own != other]
            else:
                axes = [i for i, size in enumerate(shape) if size == rows]
            if axes and (size := shape[axes[0]]) and size % rows == 0:
                batches = self._batches(operation, shape, axes[0])
                if batches and size % (batches * rows) == 0:
                    outer[size] = batches
                batches = outer[size] if size % (outer[size] * rows) == 0 else 1
                self.rows[number] = Rows(axes[0], batches, size == rows and key in shapes)
            elif rows == 1 and key not in shapes:
                self.rows[number] = Rows(None)

    def _batches(self, operation: Operation, shape: Shape, axis: int) -> int | None:
        """How many batches a result's `axis` holds, if `operation` is what put them there."""
        given = [(self.types[x].shape, self.rows.get(x)) for x in operation.inputs]
        known = [(own, x.axis, x.outer) for own, x in given if x and x.axis is not None]
        if not known or len(known) < len(given) or known[0][0][known[0][1]] == shape[axis]:
            return None
        if operation.kind == "concatenate":
            return sum(outer for _, _, outer in known)
        own, at, outer = known[0]
        before = math.prod(own[:at]) * outer // math.prod(shape[:axis])
        return before if operation.kind == "reshape" else None

    def _arrays(self) -> Iterator[tuple[Hashable, Operation, int]]:
        """The results of the loss's operations, with keys that no batch size changes."""
        counts: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)
        for operation in operations(self.body):
            for number in operation.outputs if (source := operation.place.source) else ():
                assert source
                key = source.module, source.line, source.operation, operation.kind
                kind = key, operation.place.is_backward, self.types[number].ndim
                yield (kind, next(counts[kind])), operation, number


def moved_axis(operation: Operation, rows: Mapping[int, Rows]) -> int | None:
    """The axis of the rows, if an operation of the user's puts them in another order."""
    source, equation = operation.place.source, operation.equation
    own = rows.get(operation.inputs[0]) if operation.inputs else None
    if not (source and equation and own and own.is_sure) or operation.place.is_backward:
        return None
    params, kind = equation.params, operation.kind
    if kind == "gather" and operation.outputs[0] in rows:
        axes = params["dimension_numbers"].start_index_map
    elif kind in ("rev", "sort"):
        axes = params["dimensions"] if kind == "rev" else [params["dimension"]]
    else:  # A roll cuts them in two.
        is_cut = source.function == "roll" and kind == "slice" and operation.outputs[0] not in rows
        axes = [own.axis] if is_cut else []
    return own.axis if own.axis in axes else None


def bodies(node: Node) -> list[Body]:
    return [node.body] if isinstance(node, Loop) else getattr(node, "branches", [])


def operations(body: Body) -> Iterator[Operation]:
    """Every operation once, those in loops and branches included."""
    for node in body.nodes:
        if isinstance(node, Operation):
            yield node
        for inner in bodies(node):
            yield from operations(inner)
