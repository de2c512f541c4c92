"""Cuts arrays into microbatches, and joins them again.

Row i goes to microbatch i mod k. That is the same on every topology, and no row has to leave its
device. If k does not divide the rows, the first microbatches have one row more than the others.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

Carry = TypeVar("Carry")


class RowAxis(NamedTuple):
    """Where an array has the batch's rows.

    A reshape may have merged them with other axes. Then each row has `inner` neighbouring
    positions of the axis, and the axis may hold several such batches, one after another.
    """

    axis: int = 0
    inner: int = 1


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
) -> tuple[Carry, list[jax.Array]]:
    """Calls `body(size, number, carry, parts)` for each microbatch of `arrays`, in order.

    Returns the last carry, and the body's results with all `rows` rows. No part is padded.
    """
    count = min(count, rows)
    stacks, longest, results = (
        [_stacked(x, at, rows, count) for x, at in arrays],
        -(-rows // count),
        [],
    )
    for size, numbers in part_sizes(rows, count).items():
        parts = [
            _resized(stack[numbers.start : numbers.stop], at, longest, size)
            for stack, (_, at) in zip(stacks, arrays, strict=True)
        ]
        carry, found = jax.lax.scan(
            lambda carry, given, size=size: body(size, given[0], carry, given[1]),  # type: ignore[misc]
            carry,
            (jnp.arange(numbers.start, numbers.stop), parts),
        )
        results.append(
            [_resized(x, at, size, longest) for x, at in zip(found, result_axes, strict=True)]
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


def _resized(stack: jax.Array, at: RowAxis, rows: int, to: int) -> jax.Array:
    return _with_rows(stack, at.axis + 1, at.inner, rows, to)


def _stacked(array: jax.Array, at: RowAxis, rows: int, count: int) -> jax.Array:
    """With a new first axis of microbatches, each as long as the longest."""
    longest = -(-rows // count)
    padded = _with_rows(array, at.axis, at.inner, rows, longest * count)
    stack = jnp.moveaxis(_opened(padded, at.axis, longest, count, at.inner), at.axis + 2, 0)
    return jax.lax.collapse(stack, at.axis + 1, at.axis + 4)


def _joined(stack: jax.Array, at: RowAxis, rows: int) -> jax.Array:
    """The inverse of `_stacked`."""
    count, longest = len(stack), -(-rows // len(stack))
    padded = jnp.moveaxis(_opened(stack, at.axis + 1, longest, at.inner), 0, at.axis + 2)
    padded = jax.lax.collapse(padded, at.axis, at.axis + 4)
    return _with_rows(padded, at.axis, at.inner, longest * count, rows)
