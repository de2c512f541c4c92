"""Lazy arrays: weights in a file, of which only the slices that are asked for are read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import DTypeLike

Index: TypeAlias = Any  # What NumPy takes between brackets.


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
