"""Runs a tape on the devices, and records a few numbers about each array, not the array itself.

A record has the axes (lane, cell). A *lane* is a device under pmap, or a stage in a pipeline.
"""

import collections
import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshfit.debugging.tape import Body, Choice, Loop, Operation, Place, Tape, moved_axis
from meshfit.step import jaxprs

INFINITE, NAN = 1, 2
# They give a result for each operand, with the same values.
PASSING = ("optimization_barrier", "device_put")
# They keep every value, and so need no record.
KEEPING = (
    *("reshape", "transpose", "broadcast_in_dim", "squeeze", "concatenate", "stack", "rev", "neg"),
    *("copy", "name", "stop_gradient", "sharding_constraint"),
)


class Kind(enum.IntEnum):
    """What the cells of a record hold."""

    FAULTS = enum.auto()  # For each row, or for the whole array: 0, `INFINITE` or `NAN`.
    SIZES = enum.auto()  # The values that are finite, and not; the largest; the squares over its.
    INDICES = enum.auto()  # Of a lookup: the highest that is too high, and each row's fault.
    ORDER = enum.auto()  # Of a lookup among the batch's rows: the one that each row takes.
    SUMS = enum.auto()  # Each row's share of a sum over the batch.
    COTANGENT = enum.auto()  # How much that sum counts in the loss.


Key = tuple[Kind, int]  # With the number of an array on the tape.
# Records of one shape, stacked on the third axis from the end. Loops add their axes in front.
Stacks = dict[tuple[Key, ...], Array]
Records = dict[Key, np.ndarray]


def run(tape: Tape, inputs: Sequence[Array]) -> tuple[list[Array], Stacks]:
    """The results of a tape, and its records."""
    recorder, outside = _Recorder(tape), Place(0)
    results, stacks = recorder.run(tape.body, dict(tape.constants), inputs)
    ends = zip((*tape.body.inputs, *tape.body.outputs), (*inputs, *results), strict=True)
    missing = {n: x for n, x in ends if _is_float(x) and n not in recorder.recorded}
    own = {(Kind.FAULTS, n): recorder.faults(x, None, outside) for n, x in missing.items()}
    return results, stacks | _stacked(own)


def unpack(stacks: Stacks) -> Records:
    """Each record by its key, from stacks that have a first axis of mapped devices."""
    records: Records = {}
    for keys, stack in stacks.items():
        lanes = np.moveaxis(np.asarray(stack), 0, -3)
        lanes = lanes.reshape(*lanes.shape[:-3], -1, lanes.shape[-1])
        records |= {key: lanes[..., i, :, :] for i, key in enumerate(keys)}
    return records


class _Recorder:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.recorded: set[int] = set()

    def run(
        self, body: Body, around: dict[int, Any], inputs: Sequence[Array]
    ) -> tuple[list[Array], Stacks]:
        values = around | dict(zip(body.inputs, inputs, strict=True))
        own, due, stacks = dict[Key, Array](), dict[Key, Array](), Stacks()
        for node in body.nodes:
            if isinstance(node, Operation):
                results, records = self._operation(node, [values[x] for x in node.inputs])
                due |= records
                # A record that is left for later keeps its array alive. A barrier anywhere else
                # would keep XLA from rewriting as it does in the step, such as mask * NaN to 0.
                if node.kind in jaxprs.MATMULS:
                    results, taken = jax.lax.optimization_barrier((results, due))
                    own, due = own | taken, {}
            else:
                results, inner = (
                    self._loop(node, values)
                    if isinstance(node, Loop)
                    else self._choice(node, values)
                )
                stacks |= inner
            values.update(zip(node.outputs, results, strict=True))
        return [values[x] for x in body.outputs], stacks | _stacked(own | due)

    def _loop(self, loop: Loop, values: dict[int, Any]) -> tuple[list[Array], Stacks]:
        def turn(carry: list[Array], xs: list[Array]) -> tuple[list[Array], Any]:
            results, stacks = self.run(loop.body, values, carry + xs)
            return results[: loop.carried], (results[loop.carried :], stacks)

        given = [values[x] for x in loop.inputs]
        options = {key: loop.equation.params[key] for key in ("length", "reverse")}
        carry, xs = given[: loop.carried], given[loop.carried :]
        carry, (ys, stacks) = jax.lax.scan(turn, carry, xs, **options)
        return carry + ys, stacks

    def _choice(self, choice: Choice, values: dict[int, Any]) -> tuple[list[Array], Stacks]:
        """The branches that are not taken have records of zeros."""
        branches = [functools.partial(self.run, x, values, []) for x in choice.branches]
        shapes = {k: x for branch in branches for k, x in jax.eval_shape(branch)[1].items()}

        def take(branch: Any) -> tuple[list[Array], Stacks]:
            results, stacks = branch()
            return results, jax.tree.map(jnp.zeros_like, shapes) | stacks

        return jax.lax.switch(values[choice.index], [functools.partial(take, x) for x in branches])

    def _operation(
        self, node: Operation, operands: list[Array]
    ) -> tuple[Sequence[Array], dict[Key, Array]]:
        if node.equation is None:
            return jax.lax.optimization_barrier(operands), {}
        results = jaxprs.bind(node.equation, operands, node.equation.params)
        records = self._measures(node, operands, results)
        if node.kind not in (*PASSING, *KEEPING):
            for number, x in zip(node.outputs, results, strict=True):
                if _is_float(x):
                    records[Kind.FAULTS, number] = self.faults(x, number, node.place)
                    self.recorded.add(number)
        return results, records

    def _measures(
        self, node: Operation, operands: list[Array], results: Sequence[Array]
    ) -> dict[Key, Array]:
        """What the table of modules, the examples' losses and the lookups need of an operation."""
        place, source = node.place, node.place.source
        if source is None or not results:
            return {}
        number, first = node.outputs[0], node.inputs[0] if node.inputs else -1
        if node.kind == "gather" and source.operation == "gather" and not place.is_backward:
            found = {(Kind.INDICES, number): self._indices(node, operands[1])}
            return found | self._order(node, operands[1])
        if place.is_recomputed:
            return {}
        if source.is_probe and node.kind == "mul":
            return {(Kind.SIZES, number): sizes(self._by_lane(results[0], number, place))}
        if source.operation != "reduce_sum" or place.stages > 1:
            return {}
        if node.kind == "reduce_sum" and not place.is_backward:
            if first in self._tape.rows and not results[0].ndim and _is_float(results[0]):
                shares = operands[0].astype(jnp.float32)
                return {(Kind.SUMS, number): self._by_row(jnp.sum, shares, first, place)}
        elif node.kind == "broadcast_in_dim" and place.is_backward and not jnp.ndim(operands[0]):
            return {(Kind.COTANGENT, number): jnp.real(operands[0]).astype("float32")[None, None]}
        return {}

    def faults(self, x: Array, number: int | None, place: Place) -> Array:
        codes = jnp.where(jnp.isnan(x), np.uint8(NAN), jnp.isinf(x).astype(jnp.uint8))
        return self._by_row(functools.partial(jnp.max, initial=0), codes, number, place)

    def _indices(self, node: Operation, indices: Array) -> Array:
        assert node.equation
        params, table = node.equation.params, self._tape.types[node.inputs[0]].shape
        axes = params["dimension_numbers"].start_index_map
        last = np.array([table[i] - params["slice_sizes"][i] for i in axes], np.int32)
        indices = jnp.asarray(indices).astype(jnp.int32)
        beyond = jnp.where(indices > last, indices, 0)
        is_out = ((indices < 0) | (indices > last)).astype(jnp.int32)
        largest = functools.partial(jnp.max, initial=0)
        rows = self._by_row(largest, is_out, node.inputs[1], node.place)
        return jnp.concatenate([jnp.full((len(rows), 1), largest(beyond)), rows], axis=1)

    def _order(self, node: Operation, indices: Array) -> dict[Key, Array]:
        axis = moved_axis(node, self._tape.rows)
        if axis is None or node.inputs[1] not in self._tape.rows or not node.equation:
            return {}
        i = node.equation.params["dimension_numbers"].start_index_map.index(axis)
        order = self._by_row(jnp.max, indices[..., i : i + 1], node.inputs[1], node.place)
        return {(Kind.ORDER, node.outputs[0]): order}

    def _lane_axis(self, x: Array, number: int | None, place: Place) -> int | None:
        rows = self._tape.rows.get(-1 if number is None else number)
        axes = (i for i, n in enumerate(x.shape) if n == place.stages > 1)
        return next((i for i in axes if not rows or i != rows.axis), None)

    def _by_lane(self, x: Array, number: int, place: Place) -> Array:
        axis = self._lane_axis(x, number, place)
        return x[None] if axis is None else jnp.moveaxis(x, axis, 0)

    def _by_row(self, reduce: Any, x: Array, number: int | None, place: Place) -> Array:
        """`x`, reduced to the axes (lane, row). With no rows, the second has the length 1."""
        rows = self._tape.rows.get(-1 if number is None else number)
        lane, axis = self._lane_axis(x, number, place), rows and rows.axis
        kept = [i for i in (lane, axis) if i is not None]
        x = reduce(x, axis=[i for i in range(x.ndim) if i not in kept])
        x = (x if kept == sorted(kept) else x.T).reshape(1 if lane is None else place.stages, -1)
        if rows and x.shape[1] > place.rows:
            x = reduce(x.reshape(len(x), rows.outer, place.rows, -1), axis=(1, 3))
        return x


def sizes(lanes: Array) -> Array:
    """The record of `Kind.SIZES` for an array whose first axis is the lanes."""
    axes, is_finite = tuple(range(1, lanes.ndim)), jnp.isfinite(lanes)
    values = jnp.abs(jnp.where(is_finite, lanes, 0).astype(jnp.float32))
    largest = values.max(axes, keepdims=True)
    squares = jnp.square(values / jnp.where(largest == 0, 1, largest)).sum(axes)
    counts = [x.sum(axes, jnp.float32) for x in (is_finite, ~is_finite)]
    return jnp.stack([*counts, largest.ravel(), squares], axis=1)


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _stacked(records: dict[Key, Array]) -> Stacks:
    """Stacked and not joined end to end, so that rows can stay on their devices."""
    alike: dict[Any, list[Key]] = collections.defaultdict(list)
    for key, x in records.items():
        alike[x.shape, x.dtype].append(key)
    return {tuple(keys): jnp.stack([records[key] for key in keys]) for keys in alike.values()}
