"""Which arrays of a traced gradient XLA would hold in memory, and from when until when.

It follows the compiler's habits. Cheap operations are fused into whatever reads them, and so take
no memory. Matmuls, convolutions, loops and kernels need their operands whole.
"""

import collections
import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

from jax.extend import core

from meshfit.model.stacked import LAYERS
from meshfit.step.jaxprs import MATMULS, Atom, aval

_VIEWS = {
    *("reshape", "squeeze", "transpose", "copy", "copy_p", "stop_gradient", "name"),
    *("sharding_constraint", "reduce_precision"),
}
_NEED_OPERANDS = {*MATMULS, "pallas_call", "sort", "ragged_dot_general"}
_NEED_RESULTS = ("reduce", "arg", "cum", "scatter", "select_and", "concatenate", "stack", "top_k")
# Not worth computing again for a second reader.
_COSTLY = {"exp", "tanh", "logistic", "erf", "erf_inv", "log", "pow", "sin", "cos", "random_bits"}


class Kind(enum.Enum):
    """What a buffer holds, which decides how a strategy divides it among devices."""

    PLAIN = enum.auto()
    # Kept between blocks, where a tensor group does not split it.
    BETWEEN_BLOCKS = enum.auto()
    # A weight, put together for use. It takes no memory unless weights are sharded.
    GATHERED = enum.auto()
    # A gradient, or what a loop stacks up: sharded as gradients are, unless it has rows.
    RESULT = enum.auto()


class Extent(NamedTuple):
    """An array's size, for any number of rows: `elements * rows ** power`."""

    elements: float
    power: int
    itemsize: int

    @property
    def size(self) -> float:
        """The number of elements at 2**16 rows, where any array with rows outweighs a weight."""
        return self.elements * 2.0 ** (16 * self.power)


Measure = Callable[[Atom], Extent]


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array in memory. `born` and `last_read` count the equations run until then."""

    extent: Extent
    kind: Kind
    born: int
    last_read: int
    in_stack: bool = False  # Whether a `Stack`'s loop makes it.


@dataclasses.dataclass(eq=False)
class _Value:
    """An array of the program. Until it has a buffer, readers compute it from `sources`."""

    extent: Extent
    sources: frozenset["_Value"] = frozenset()
    buffer: Buffer | None = None
    is_weight: bool = False
    is_given: bool = False


def buffers(jaxpr: core.Jaxpr, extent: Measure) -> list[Buffer]:
    """The buffers of a jaxpr from the model's arrays to their gradients, sized by `extent`."""
    walk = _Walk(extent)
    weights = [_Value(extent(v), is_weight=True, is_given=True) for v in jaxpr.invars]
    for value in walk.run(jaxpr, weights):
        # A gradient is made whole, and only then scattered.
        made = max((s.buffer.born for s in walk.leaves(value) if s.buffer), default=walk.time)
        if value.buffer and value.buffer.kind is Kind.RESULT:
            value.buffer.last_read = walk.time
        else:
            walk.buffers.append(Buffer(value.extent, Kind.RESULT, made + 1, walk.time))
    return walk.buffers


def _size(value: _Value) -> float:
    return value.extent.size


class _Walk:
    """Goes through a jaxpr in order, and records each buffer and its last read."""

    def __init__(self, extent: Measure) -> None:
        self.extent = extent
        self.buffers: list[Buffer] = []
        self.time = 0

    def leaves(self, value: _Value) -> frozenset[_Value]:
        return frozenset([value]) if value.buffer or value.is_given else value.sources

    def read(self, value: _Value) -> None:
        for leaf in self.leaves(value):
            if leaf.buffer:
                leaf.buffer.last_read = self.time

    def hold(self, value: _Value, kind: Kind = Kind.PLAIN) -> _Value:
        """Gives `value` a buffer, if it has none, and reads it."""
        if not value.buffer and (value.is_weight or not value.is_given):
            self.read(value)
            kind = Kind.GATHERED if value.is_weight else kind
            value.buffer = Buffer(value.extent, kind, self.time, self.time)
            self.buffers.append(value.buffer)
        self.read(value)
        return value

    def run(self, jaxpr: core.Jaxpr, inputs: list[_Value]) -> list[_Value]:
        values = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        readers = collections.Counter(id(v) for e in jaxpr.eqns for v in e.invars)

        def find(variable: Atom) -> _Value:
            return values.get(id(variable)) or _Value(self.extent(variable), is_given=True)

        for equation in jaxpr.eqns:
            self.time += 1
            is_shared = any(readers[id(v)] > 1 for v in equation.outvars)
            results = self.apply(equation, [find(v) for v in equation.invars], is_shared)
            values.update(zip(map(id, equation.outvars), results, strict=True))
        return [find(v) for v in jaxpr.outvars]

    def apply(
        self, equation: core.JaxprEqn, operands: list[_Value], is_shared: bool
    ) -> list[_Value]:
        name = equation.primitive.name
        results = [_Value(self.extent(v)) for v in equation.outvars]
        bodies = list(core.jaxprs_in_params(equation.params))
        if name in _VIEWS:
            return operands[:1]
        if name == "optimization_barrier":
            return [x if x.is_weight else self.hold(x) for x in operands]
        if name == "scan":
            first = len(self.buffers)
            self.loop(bodies[0], operands, results)
            for buffer in self.buffers[first:]:
                buffer.in_stack |= LAYERS in str(equation.source_info.name_stack)
            return results
        if name in ("checkpoint", "remat2") and equation.params["differentiated"]:
            return self.run(bodies[0], [self.enter(x) for x in operands])
        if name not in _NEED_OPERANDS and len(bodies) == 1 and _is_call(equation, bodies[0]):
            return self.run(bodies[0], operands)
        if name in _NEED_OPERANDS or (bodies and not name.startswith(_NEED_RESULTS)):
            for value in (*operands, *results):
                self.hold(value)
                if name == "conv_general_dilated":  # A copy, with its axes in the kernel's order.
                    self.hold(_Value(value.extent))
            return results
        if name == "gather":
            self.hold(operands[0])
        sources = frozenset().union(*map(self.leaves, operands))
        for result in results:
            result.sources = sources
            is_costly = name in _COSTLY or sum(map(_size, sources)) > 1.5 * _size(result)
            if name.startswith(_NEED_RESULTS) or name == "gather" or (is_shared and is_costly):
                self.hold(result)
        return results

    def enter(self, value: _Value) -> _Value:
        """Passes an operand into a rematerialised block, which gathers its weights anew."""
        if value.is_weight:
            return _Value(value.extent, is_weight=True, is_given=True)
        if value.buffer and value.buffer.kind is Kind.PLAIN:
            value.buffer.kind = Kind.BETWEEN_BLOCKS
        return self.hold(value, Kind.BETWEEN_BLOCKS)

    def loop(self, body: core.Jaxpr, operands: list[_Value], results: list[_Value]) -> None:
        inputs = []
        for operand, inner in zip(operands, body.invars, strict=True):
            is_stacked = operand.extent != self.extent(inner)
            if operand.is_weight and is_stacked:
                inputs.append(_Value(self.extent(inner), is_weight=True, is_given=True))
            else:
                if operand.is_weight or operand.sources:  # Zeros become the result's buffer.
                    self.hold(operand)
                inputs.append(_Value(self.extent(inner), is_given=True))
        for result, output in zip(results, body.outvars, strict=True):
            kind = Kind.PLAIN if result.extent == self.extent(output) else Kind.RESULT
            is_input = any(output is variable for variable in body.invars)
            self.hold(result, Kind.BETWEEN_BLOCKS if is_input else kind)
        for value in self.run(body, inputs):
            self.read(value)
        for value in (*operands, *results):
            self.read(value)


def _is_call(equation: core.JaxprEqn, body: core.Jaxpr) -> bool:
    outer, inner = ([aval(v).shape for v in each] for each in (equation.invars, body.invars))
    is_reduction = equation.primitive.name.startswith(_NEED_RESULTS)
    return outer == inner and len(body.outvars) == len(equation.outvars) and not is_reduction
