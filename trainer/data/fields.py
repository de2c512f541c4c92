"""Turns examples into the numeric arrays of a batch, and says exactly where that fails."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from meshfit.console import notice
from meshfit.data.precision import MOST_BYTES, MOST_ROWS, Sample
from meshfit.errors import UsageError, some_of
from meshfit.trees import Batch, Example, PyTree

# The split name of a source that is given directly.
UNNAMED = ""


def map_fields(function: Callable, first: PyTree, *rest: PyTree, name: str = "") -> PyTree:
    """Calls `function(name, *values)` on each field of like structures.

    Dicts and tuples are structure. A list is one array, unless it is a whole example made of
    arrays. Dict entries for which `function` returns None are left out. In a tuple, the None stays.
    """

    def inner(key: object) -> PyTree:
        values = (other[key] for other in rest)
        return map_fields(function, first[key], *values, name=f"{name}/{key}".lstrip("/"))

    if isinstance(first, Mapping):
        return {key: value for key in first if (value := inner(key)) is not None}
    if _is_tuple(first, name):
        items = [inner(i) for i in range(len(first))]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    return function(name, first, *rest)


def _is_tuple(value: object, name: str) -> bool:
    if isinstance(value, list) and not name:
        return any(np.ndim(item) for item in value if hasattr(item, "__array__"))
    return isinstance(value, tuple)


def field_names(example: Example) -> list[str]:
    names: list[str] = []
    map_fields(lambda name, _: names.append(name), example)
    return names


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufc" or jax.dtypes.issubdtype(array.dtype, np.floating)


def not_finite(example: Example) -> list[str]:
    """The fields that hold a NaN or an infinity."""
    found: list[str] = []

    def look(name: str, value: object) -> None:
        if is_numeric(array := np.asarray(value)) and not np.isfinite(array).all():
            found.append(name)

    map_fields(look, example)
    return found


def where(split: str, field: str | None = None, index: object = None) -> str:
    """The place that an error begins with, as in "Split 'train', field 'x', index 3"."""
    parts = [
        "The source" if split == UNNAMED else f"Split {split!r}",
        field and f"field {field!r}",
        index is not None and f"index {index}",
    ]
    return ", ".join(part for part in parts if part)


def refuse_dataclass(value: object, place: str) -> None:
    """Raises if `value` is a dataclass, which NumPy would take for one non-numeric object."""
    if dataclasses.is_dataclass(value) and not hasattr(value, "__array__"):
        raise UsageError(
            f"{place}: a {type(value).__name__} is a dataclass, which meshfit cannot batch. Use a "
            "dict or a namedtuple, as with meshfit.data.transform(source, lambda x, rng: vars(x))."
        )


def narrow(array: np.ndarray, split: str, field: str, indices: ArrayLike) -> np.ndarray:
    """Casts `array` to JAX's dtype, or raises on overflow. `indices` label its leading axes."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    lost = result != array if dtype.kind in "iu" else np.isinf(result) & ~np.isinf(array)
    if lost.any():
        spot = np.unravel_index(lost.argmax(), lost.shape)
        index = np.asarray(indices)[spot[: np.ndim(indices)]]
        raise UsageError(
            f"{where(split, field, index)}: {array[spot]} does not fit {dtype}. "
            "Rescale or drop that field, or enable jax_enable_x64."
        )
    return result


class Fields:
    """Checks each batch of a split against the first, so that one compiled step fits them all."""

    def __init__(self, split: str, noticed: set[str]) -> None:
        self.split = split
        self._noticed = noticed
        self._first: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        self._sample = Sample()

    def sample(self, batch: Batch, axes: int) -> None:
        """Adds a batch's float64 fields to the sample. Its first `axes` axes index examples."""
        if self._sample.is_full or jax.enable_x64.value:
            return
        wide: dict[str, np.ndarray] = {}

        def look(name: str, array: np.ndarray | None) -> None:
            if array is not None and array.dtype.kind == "f" and array.itemsize > 4:
                wide[name] = array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:])

        map_fields(look, batch)
        self._sample.add(wide)

    def sample_table(self, table: Any) -> None:
        """Takes the whole float64 sample now, from rows spread evenly over a `Table`."""
        if not self._sample.is_full:
            each = sum(x.nbytes for x in jax.tree.leaves(table.take(np.zeros(1, int))))
            count = min(len(table), MOST_ROWS, max(MOST_BYTES // max(each, 1), 8))
            self.sample(table.take(np.linspace(0, len(table) - 1, count).astype(int)), 1)
            self._sample.close()

    @property
    def ruined(self) -> Mapping[str, str]:
        """The float64 fields that float32 would ruin, as far as has been seen."""
        return self._sample.ruined

    def refuse_ruined(self, read: Collection[str]) -> None:
        """Raises if a `ruined` field is among those that the user's code has `read`."""
        for name, effect in self.ruined.items():
            if name in read:
                raise UsageError(
                    f"{where(self.split, name)} is float64, and {effect}. Subtract a reference "
                    "value or take the differences in NumPy first, or enable jax_enable_x64. If "
                    "the rounding does no harm, cast the field with .astype('float32')."
                )

    def stack(self, examples: Sequence[Example], indices: np.ndarray) -> Batch:
        """Stacks examples into a batch. `indices` name them in errors."""
        expected = set(field_names(examples[0]))
        for example, index in zip(examples, indices, strict=True):
            if example is None or (found := set(field_names(example))) != expected:
                got = "is None" if example is None else f"has the fields {sorted(found)}"
                which = f" {sorted(expected)}" if any(expected) else ""
                raise UsageError(
                    f"{where(self.split, None, index)}: the example {got}, but every example "
                    f"must have the same fields{which}."
                )
        return map_fields(lambda name, *values: self._column(name, values, indices), *examples)

    def _column(self, name: str, values: Sequence[object], indices: np.ndarray) -> np.ndarray:
        arrays = [self.as_array(value, name, i) for value, i in zip(values, indices, strict=True)]
        numeric = [is_numeric(array) for array in arrays]
        if not any(numeric) and name not in self._first:
            return np.empty(len(arrays), object)
        for array, ok, index in zip(arrays, numeric, indices, strict=True):
            if not ok:
                raise UsageError(
                    f"{where(self.split, name, index)}: {array.tolist()!r:.60} is not a number, "
                    "though other examples have numbers there. Fix or drop that example."
                )
            if array.shape != arrays[0].shape:
                raise self._misshapen(name, index, array.shape, arrays[0].shape)
        return np.stack(arrays)

    def as_array(self, value: object, name: str, index: object) -> np.ndarray:
        refuse_dataclass(value, where(self.split, name, index))
        try:
            return np.asarray(value)
        except ValueError:
            if isinstance(value, list) and _is_text(value):
                return np.empty((), object)
            raise UsageError(
                f"{where(self.split, name, index)}: its rows differ in length, so it is no array. "
                "Pad it in a meshfit.data.transform."
            ) from None

    def _misshapen(self, name: str, index: object, shape: tuple, expected: tuple) -> UsageError:
        return UsageError(
            f"{where(self.split, name, index)}: shape {shape} differs from {expected} in other "
            "examples. Resize with meshfit.data.transform, or pad with meshfit.data.pad_to_buckets."
        )

    def finish(self, batch: Batch, indices: np.ndarray, varying: bool = False) -> Batch:
        """Drops text and casts numbers. With `varying`, the first axis of a field may change."""
        dropped: list[str] = []

        def finish(name: str, array: np.ndarray | None) -> np.ndarray | None:
            if array is None:
                return None
            if not is_numeric(array):
                dropped.append(name)
                return None
            array = narrow(array, self.split, name, indices)
            shape = array.shape[indices.ndim :]
            first_shape, dtype = self._first.setdefault(name, (shape, array.dtype))
            if shape[varying:] != first_shape[varying:]:
                raise self._misshapen(name, indices.flat[0], shape, first_shape)
            if array.dtype != dtype and not np.array_equal(array.astype(dtype), array):
                raise UsageError(
                    f"{where(self.split, name, indices.flat[0])}: this batch is {array.dtype}, "
                    f"but the first was {dtype}. Give the field one dtype."
                )
            return array.astype(dtype, copy=False)

        self.sample(batch, indices.ndim)
        batch = map_fields(finish, batch)
        if not jax.tree.leaves(batch):
            raise UsageError(
                f"{where(self.split)} has no numeric field. Turn text into numbers with "
                "meshfit.data.transform."
            )
        if new := [name for name in dropped if name not in self._noticed]:
            self._noticed.update(new)
            notice(f"Left out of the batches, as it is not numeric: {some_of(map(repr, new))}.")
        return batch


def _is_text(value: object) -> bool:
    return all(map(_is_text, value)) if isinstance(value, list) else isinstance(value, str | bytes)
