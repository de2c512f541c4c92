"""Cuts arrays into microbatches, and joins them again.

Row i goes to microbatch i mod k. That is the same on every topology, and no row has to leave its
device. If k does not divide the rows, the first microbatches have one row more than the others.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

Carry = TypeVar("Carry")
_TURNS = "meshfit_turns"


class RowAxis(NamedTuple):
    """Where an array has the batch's rows.

    A reshape may have merged them with other axes. Then each row has `inner` neighbouring
    positions of the axis, and the axis may hold several such batches, one after another.
    """

    axis: int = 0
    inner: int = 1


class Turns(NamedTuple):
    """Which rows each turn of a loop over microbatches has. The debugger reads it off the trace."""

    microbatches: int  # In all.
    size: int  # The rows in each of this loop's.
    first: int = 0  # The number of the one in its first turn.
    stages: int = 1  # In a pipeline, each later stage is one microbatch behind.
    rows: int = 0  # That a pipeline was given, before padding.

    def scope(self) -> Any:
        """The named scope to trace the loop in."""
        return jax.named_scope("_".join([_TURNS, *map(str, self)]))


def turns_in(scopes: str) -> Turns | None:
    """The `Turns` of a loop that was traced in these named scopes."""
    found = re.search(rf"{_TURNS}_([\d_]+)", scopes)
    return Turns(*map(int, found[1].split("_"))) if found else None


def part_sizes(rows: int, count: int) -> dict[int, range]:
    """For each size that a microbatch has, the numbers of those that have it."""
    size, larger = divmod(rows, count)
    sizes = {size + 1: range(larger), size: range(larger, count)}
    return {size: numbers for size, numbers in sizes.items() if size and numbers}


def scan_parts(
    body: Callable[[int, jax.Array, Carry, list[jax.Array]], tuple[Carry, list[jax.Array]]],
    carry: Carry,
    arrays: Sequence[tuple[jax.Array, RowAxis]],
    result_axes: Sequence[RowAxis],
    rows: int,
    count: int,
    is_data: Sequence[bool],
) -> tuple[Carry, list[jax.Array]]:
    """Calls `body(size, number, carry, parts)` for each microbatch of `arrays`, in order, under
    activation checkpointing.

    Returns the last carry, and the body's results with all `rows` rows. No part is padded. An
    array that `is_data`, and so has no gradient to put together, is read where it lies.
    """
    count = min(count, rows)
    longest, results = -(-rows // count), []

    def stacked(array: jax.Array, at: RowAxis) -> jax.Array:
        return jnp.moveaxis(_with_microbatch_axis(array, at, rows, count), at.axis + 2, 0)

    def turn(size: int, carry: Carry, given: tuple[jax.Array, list[Any]]) -> Any:
        number, parts = given[0], []
        for (array, at), part in zip(arrays, given[1], strict=True):
            if part is None:
                opened = _with_microbatch_axis(array, at, rows, count)
                part = jax.lax.dynamic_index_in_dim(opened, number, at.axis + 2, keepdims=False)
            part = jax.lax.collapse(part, at.axis, at.axis + 3)
            parts.append(_with_rows(part, at.axis, at.inner, longest, size))
        return body(size, number, carry, parts)

    for size, numbers in part_sizes(rows, count).items():
        stacks = [
            None if flag else stacked(*pair)[numbers.start : numbers.stop]
            for pair, flag in zip(arrays, is_data, strict=True)
        ]
        given = jnp.arange(numbers.start, numbers.stop), stacks
        turn_once = jax.checkpoint(functools.partial(turn, size), prevent_cse=False)
        with Turns(count, size, numbers.start).scope():
            carry, found = jax.lax.scan(turn_once, carry, given)
        results.append(
            [
                _with_rows(x, at.axis + 1, at.inner, size, longest)
                for x, at in zip(found, result_axes, strict=True)
            ]
        )
    joined = zip(result_axes, *results, strict=True)
    return carry, [_joined(jnp.concatenate(each), at, rows) for at, *each in joined]


def interleave(parts: jax.Array) -> jax.Array:
    """From the axes (microbatch, row, ...) to the rows in the batch's order."""
    return jax.lax.collapse(parts.swapaxes(0, 1), 0, 2)


def _opened(array: jax.Array, axis: int, *sizes: int) -> jax.Array:
    """With one axis split into those of `sizes`, after one for whatever they leave."""
    outer = array.shape[axis] // math.prod(sizes)
    return array.reshape(*array.shape[:axis], outer, *sizes, *array.shape[axis + 1 :])


def _with_rows(array: jax.Array, axis: int, inner: int, rows: int, to: int) -> jax.Array:
    """With `to` rows in place of `rows`. Rows that are added are never used."""
    if to == rows:
        return array
    opened = _opened(array, axis, rows, inner)
    if to < rows:
        opened = jax.lax.slice_in_dim(opened, 0, to, axis=axis + 1)
    else:
        extra = [(0, (to - rows) * (i == axis + 1), 0) for i in range(opened.ndim)]
        opened = jax.lax.pad(opened, jnp.zeros((), array.dtype), extra)
    return jax.lax.collapse(opened, axis, axis + 3)


def _with_microbatch_axis(array: jax.Array, at: RowAxis, rows: int, count: int) -> jax.Array:
    """With the rows' axis split into (batch, row, microbatch, inner)."""
    longest = -(-rows // count)
    padded = _with_rows(array, at.axis, at.inner, rows, longest * count)
    return _opened(padded, at.axis, longest, count, at.inner)


def _joined(stack: jax.Array, at: RowAxis, rows: int) -> jax.Array:
    """All rows in the batch's order, from a first axis of equally long microbatches."""
    count, longest = len(stack), -(-rows // len(stack))
    padded = jnp.moveaxis(_opened(stack, at.axis + 1, longest, at.inner), 0, at.axis + 2)
    padded = jax.lax.collapse(padded, at.axis, at.axis + 4)
    return _with_rows(padded, at.axis, at.inner, longest * count, rows)
