"""Lazy arrays: weights in a file, of which only the slices that are asked for are read."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import DTypeLike

Index: TypeAlias = Any  # What NumPy takes between brackets.
_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]
    # Set for an array from a checkpoint, with the dtype that it was computed in.
    checksum: tuple[int, str] | None = None
    # What any adapters among these weights were multiplied by in training, if that is known.
    lora_scale: float | None = None
    is_a_runs: bool = False  # Then its name is a path of ours, and never a published one.

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.read(index)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(tuple(slice(0, n) for n in self.shape)), dtype)

    @property
    def T(self) -> "Lazy":
        """The transpose, still unread."""
        shape = self.shape[::-1]
        return Lazy(shape, lambda index: self.read(_per_axis(index, shape)[::-1]).T)


def lazy(array: Any) -> Lazy:
    """Wraps anything that has a shape and can be sliced."""
    source = np.asarray(array) if isinstance(array, list) else array
    return Lazy(tuple(np.shape(array)), lambda index: np.asarray(source[index]))


def sliceable(array: Any) -> Any:
    """`array` itself if the host can read slices of it, or else as a NumPy array."""
    is_other = isinstance(array, jax.Array | list) or not hasattr(array, "__getitem__")
    return np.asarray(array) if is_other else array


def stacked(layers: Sequence[Lazy]) -> Lazy:
    """Stacks arrays along a new first axis. Index the result with one slice for each axis."""
    return Lazy(
        (len(layers), *layers[0].shape),
        lambda index: np.stack([layer[index[1:]] for layer in layers[index[0]]]),
    )


def as_in_flax(kernel: Lazy) -> Lazy:
    """From PyTorch's axes (outputs, inputs, ...) to Flax's, (..., inputs, outputs)."""
    order = (*range(2, len(kernel.shape)), 1, 0)
    shape = tuple(kernel.shape[axis] for axis in order)

    def read(index: Index) -> np.ndarray:
        *sides, inputs, outputs = _per_axis(index, shape)
        return kernel[(outputs, inputs, *sides)].transpose(order)

    return kernel.T if len(shape) == 2 else Lazy(shape, read)


def rows_of(array: Lazy, matrix: int, first: int, count: int) -> Lazy:
    """`array[matrix, first : first + count]`, of three axes."""
    shape = count, array.shape[2]

    def read(index: Index) -> np.ndarray:
        rows, columns = _per_axis(index, shape)
        start, stop, _ = rows.indices(count)
        return array[matrix : matrix + 1, first + start : first + stop, columns][0]

    return Lazy(shape, read)


def grown(array: Lazy, axis: int, more: int) -> Lazy:
    """`array` with `more` entries along `axis`, each the mean of the old ones."""
    if axis:
        return grown(array.T, 0, more).T
    count, rest = array.shape[0], array.shape[1:]

    @functools.cache
    def mean() -> np.ndarray:
        starts = range(0, count, _ROWS_AT_ONCE)
        pieces = (
            array[_per_axis(slice(i, min(i + _ROWS_AT_ONCE, count)), array.shape)] for i in starts
        )
        return np.sum([piece.astype(np.float64).sum(0) for piece in pieces], 0) / count

    def read(index: Index) -> np.ndarray:
        rows, *others = _per_axis(index, (count + more, *rest))
        start, stop, _ = rows.indices(count + more)
        if stop <= count:
            return array[(slice(start, stop), *others)]
        first = min(start, count - 1)  # At least one row, which has the dtype.
        old = array[(slice(first, count), *others)]
        row = np.asarray(mean()[tuple(others)]).astype(old.dtype)
        return np.concatenate([old, np.broadcast_to(row, (stop - count, *row.shape))])[
            start - first :
        ]

    return Lazy((count + more, *rest), read)


def looks_the_same(one: Lazy, other: Lazy) -> bool:
    """Whether two tables have one shape and the same first rows."""
    rows = slice(0, min(one.shape[0], 256)) if one.shape else ...
    return one.shape == other.shape and np.array_equal(one[rows], other[rows])


def split_to(array: Lazy, shape: tuple[int, ...]) -> Lazy:
    """Reshapes `array` to `shape` by splitting axes, or returns it as it is if that cannot be
    done. Index the result with one slice for each axis."""
    groups = _groups(array.shape, shape)
    if groups is None or shape == array.shape:
        return array

    def read(index: Index) -> np.ndarray:
        # The first axis of each group says which stretch to read. The others are cut afterwards.
        stretches, sizes, cuts = [], list(shape), list(index)
        for first, *rest in groups:
            start, stop, _ = index[first].indices(shape[first])
            inner = math.prod(shape[axis] for axis in rest)
            stretches.append(slice(start * inner, stop * inner))
            sizes[first], cuts[first] = stop - start, slice(None)
        return array[tuple(stretches)].reshape(sizes)[tuple(cuts)]

    return Lazy(shape, read)


def _groups(merged: tuple[int, ...], shape: tuple[int, ...]) -> list[list[int]] | None:
    """For each axis of `merged`, the axes of `shape` that make it up."""
    axes, groups = list(range(len(shape))), []
    for size in merged:
        group: list[int] = []
        while axes and (not group or math.prod(shape[axis] for axis in group) < size):
            group.append(axes.pop(0))
        if not group or math.prod(shape[axis] for axis in group) != size:
            return None
        groups.append(group)
    if not groups or any(shape[axis] != 1 for axis in axes):
        return None
    groups[-1] += axes
    return groups


def _per_axis(index: Index, shape: tuple[int, ...]) -> tuple[Index, ...]:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is ... or isinstance(part, slice | int | np.integer) for part in parts):
        raise IndexError("A transposed array takes whole numbers and slices. Use np.asarray first.")
    gap = parts.index(...) if ... in parts else len(parts)
    before, after = parts[:gap], parts[gap + 1 :]
    return (*before, *(slice(0, n) for n in shape[gap : len(shape) - len(after)]), *after)
