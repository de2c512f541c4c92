"""Estimates the activations of a step from its trace, without compiling."""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.extend.core import Jaxpr, JaxprEqn
from ml_collections import ConfigDict

from meshfit.analysis import liveness
from meshfit.analysis.liveness import Extent, Kind
from meshfit.model.policy import CALL, Findings
from meshfit.model.site import Site
from meshfit.model.spec import Arrays
from meshfit.step import jaxprs
from meshfit.step.jaxprs import Atom
from meshfit.step.objective import Inputs, Objective
from meshfit.step.phases import PhaseSpec
from meshfit.step.program import Program
from meshfit.trees import Example

# For gaps between buffers, and work that the compiler reorders. Fitted to the examples on an H100.
_SLACK = 1.15


class Shares(NamedTuple):
    """How a strategy divides arrays among devices, besides by rows. The integers are widths."""

    tensor: int = 1
    weights_are_sharded: bool = False
    gradients: float = 1.0  # The fraction of the gradients that one device keeps.
    sequence: int = 1
    stages: int = 1


class Activations:
    """The arrays of a step's forward and backward passes, and how each grows with the rows."""

    def __init__(
        self, program: Program, config: ConfigDict, example: Example, device: jax.Device
    ) -> None:
        findings: list[Findings] = []
        site = Site(device, is_sketch=True)
        objective = Objective(program.methods, program.spec, config, site, record=findings)

        def backward(phase: PhaseSpec, arrays: Arrays, rows: int) -> Arrays:
            def loss(trained: Arrays) -> jax.Array:
                batch = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), example)
                inputs = Inputs(batch, jnp.zeros((), jnp.int32), jax.random.key(0), training=True)
                own = dataclasses.replace(objective, phase=phase.name)
                return own.loss(arrays | trained, inputs)[0].sums.sum()

            return jax.grad(loss)({name: arrays[name] for name in phase.trained})

        def trace(rows: int) -> Jaxpr:
            step = jax.make_jaxpr(
                lambda arrays: [backward(x, arrays, rows) for x in program.phases]
            )
            return jaxprs.without_dead_code(step(program.spec.abstract_arrays()).jaxpr)

        jaxpr, extent = _with_extents(trace, config.batch_size)
        buffers, turns = liveness.buffers(jaxpr, extent), _turns(jaxpr)
        calls = functools.reduce(operator.or_, (found.calls for found in findings))
        self._calls = {call: count * turns.get(call, 1) for call, count in calls.items()}
        self._passes = max(1, *(found.passes for found in findings))
        # The shapes of the modules' results that have the batch's rows.
        self.shapes = {shape for found in findings for shape in found.shapes}
        self._kinds = np.array([buffer.kind for buffer in buffers])
        self._in_stack = np.array([buffer.in_stack for buffer in buffers])
        self._born, self._last_read = np.array([(b.born, b.last_read) for b in buffers]).T
        self._bytes = np.array([b.extent.elements * b.extent.itemsize for b in buffers])
        self._powers = np.array([buffer.extent.power for buffer in buffers])

    def block_class(self) -> str | None:
        """The class most worth rematerialising: the outermost of the user's own that repeats.

        Failing that, a layer of Flax's, whose weights FSDP then need not keep gathered.
        """
        calls = [(name, depth, count) for (name, depth), count in self._calls.items()]
        inner = [c for c in calls if not (hasattr(nnx, c[0]) or hasattr(linen, c[0]))]
        repeated = (
            [c for c in inner if c[2] > self._passes]
            or [c for c in inner if c[1] > 0]
            or [c for c in calls if c[0] in ("Linear", "Dense", "Conv") and c[2] > 2]
        )
        return min(repeated, key=lambda c: (c[1], -c[2]))[0] if repeated else None

    def peak_bytes(self, rows: int, shares: Shares, parts: int = 1, offload: bool = False) -> int:
        """The most that the forward and backward passes hold at once, gradients included.

        A pipeline takes the `rows` in `parts`. With `offload`, blocks' inputs are on the host.
        """
        kinds, has_rows = self._kinds, self._powers > 0
        is_split = np.where(has_rows, kinds != Kind.BETWEEN_BLOCKS, kinds != Kind.RESULT)
        sizes = self._bytes * float(rows) ** self._powers / np.where(is_split, shares.tensor, 1)
        sizes[(kinds == Kind.RESULT) & ~has_rows] *= shares.gradients
        sizes[has_rows] /= shares.sequence
        is_stacked = has_rows & self._in_stack & (kinds == Kind.RESULT)
        # A stage keeps its own layers' results for every tick, and works on one part at a time.
        sizes[is_stacked] *= (parts + shares.stages - 1) / (parts * shares.stages)
        sizes[has_rows & self._in_stack & ~is_stacked] /= parts
        if offload:
            sizes[has_rows & ((kinds == Kind.RESULT) | (kinds == Kind.BETWEEN_BLOCKS))] = 0
        if not shares.weights_are_sharded:
            sizes[kinds == Kind.GATHERED] = 0
        changes = np.zeros(self._last_read.max() + 3)
        np.add.at(changes, self._born, sizes)
        np.add.at(changes, np.maximum(self._last_read, self._born) + 1, -sizes)
        return int(changes.cumsum().max() * _SLACK)


def _turns(jaxpr: Jaxpr) -> dict[tuple[str, int], int]:
    """For the module calls inside a scan, by class name and depth: the longest such scan."""
    turns: dict[tuple[str, int], int] = {}
    for scan in (x for x in jaxprs.walk(jaxpr) if x.primitive.name == "scan"):
        scopes = {str(x.source_info.name_stack) for x in jaxprs.walk(scan.params["jaxpr"])}
        for name, depth in re.findall(rf"{CALL}:(\w+):(\d+)", " ".join(scopes)):
            call = name, int(depth)
            turns[call] = max(turns.get(call, 1), scan.params["length"])
    return turns


def _with_extents(trace: Callable[[int], Jaxpr], rows: int) -> tuple[Jaxpr, liveness.Measure]:
    """A trace, and the size of each of its variables for any number of rows.

    A second trace shows which arrays grow. Where that does not match the first, or fails, an array
    is taken to grow if its first axis could hold the rows.
    """
    traces = {rows: trace(rows)}
    for size in (2, 3):  # With one row, JAX leaves out axes.
        if len(traces.keys() - {1}) < 2:
            with contextlib.suppress(Exception):  # The user's code owes us no other size.
                traces[size] = traces.get(size) or trace(size)
    rows, *others = [size for size in traces if size > 1] or [1]
    powers: dict[int, int] = {}
    second = jaxprs.walk(traces[others[0]]) if others else ()
    pairs = zip(jaxprs.walk(traces[rows]), second, strict=False)
    for a, b in itertools.takewhile(lambda pair: pair[0].primitive is pair[1].primitive, pairs):
        for x, y in zip(_variables(a), _variables(b), strict=False):
            if _size(x) and _size(y):
                powers[id(x)] = max(round(math.log(_size(x) / _size(y), rows / others[0])), 0)

    def extent(variable: Atom) -> Extent:
        shape: tuple[int, ...] = getattr(variable.aval, "shape", ())
        power = powers.get(id(variable), int(bool(shape) and shape[0] % rows == 0))
        size = _size(variable)
        return Extent(size / rows**power, power, size and jaxprs.aval(variable).dtype.itemsize)

    powers |= dict.fromkeys(map(id, traces[rows].invars), 0)  # The weights.
    return traces[rows], extent


def _variables(equation: JaxprEqn) -> list[Atom]:
    inner = (v for body in jaxprs.bodies(equation) for v in jaxprs.opened(body)[0].invars)
    return [*equation.invars, *equation.outvars, *inner]


def _size(variable: Atom) -> int:
    return getattr(variable.aval, "size", 0)
