"""Turns examples into the numeric arrays of a batch, and says exactly where that fails."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from meshfit.console import notice
from meshfit.data.batched import is_instance
from meshfit.data.precision import MOST_BYTES, MOST_ROWS, Sample
from meshfit.data.stacking import stacked
from meshfit.errors import UsageError, some_of
from meshfit.trees import Batch, Example, PyTree

# The split name of a source that is given directly.
UNNAMED = ""


def map_fields(function: Callable, first: PyTree, *rest: PyTree, name: str = "") -> PyTree:
    """Calls `function(name, *values)` on each field of like structures.

    Dicts and tuples are structure. A list is one array, unless it is a whole example made of
    arrays. Dict entries for which `function` returns None are left out. In a tuple, the None stays.
    """

    def inner(key: Any) -> PyTree:
        values = [other[key] for other in rest]
        label = first._fields[key] if hasattr(first, "_fields") else key  # As JAX names it.
        return map_fields(
            function, first[key], *values, name=f"{name}/{label}" if name else str(label)
        )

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
    """Checks each batch of a split against the first, so that one compiled step fits them all.

    A value that is missing or does not fit is a *flaw*. It is refused only if the user's code reads
    its field, so that ids and unused columns may come along.

    Attributes:
        left_out: For each field that is text or held only None, the error for reading it.
    """

    def __init__(self, split: str, noticed: set[str]) -> None:
        self.split = split
        self.left_out: dict[str, str] = {}
        self._absent: set[str] = set()  # Those that held only None, whatever comes later.
        self._noticed = noticed
        self._first: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        self._modes: dict[str, str] = {}  # Of each field's first PIL image.
        self._flaws: dict[str, str] = {}
        self._sample = Sample()

    def for_a_pass(self) -> "Fields":
        """These fields with no flaws noted yet, since the user may have mended the source."""
        fields = copy.copy(self)
        fields._flaws = {}
        return fields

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

    def inspect_table(self, table: Any) -> None:
        """Notes a `Table`'s overflows, and takes the whole float64 sample from all over it.

        Its first rows may be sorted, and so far more alike than the rest.
        """
        self._flaws |= table.overflows
        if not self._sample.is_full:
            each = sum(x.nbytes for x in jax.tree.leaves(table.take(np.zeros(1, int))))
            count = min(len(table), MOST_ROWS, max(MOST_BYTES // max(each, 1), 8))
            self.sample(table.take(np.linspace(0, len(table) - 1, count).astype(int)), 1)
            self._sample.close()

    @property
    def has_flaws(self) -> bool:
        """Whether any value so far was missing, overflowed, or would be ruined by float32."""
        return bool(self._flaws or self._sample.ruined)

    def refuse_flaws(self, read: Collection[str]) -> None:
        """Raises if a field with a flaw is among those that the user's code has `read`."""
        for name, message in list(self._flaws.items()):  # The loader's thread adds to them.
            if name in read:
                raise UsageError(message)
        for name, effect in self._sample.ruined.items():
            if name in read:
                raise UsageError(
                    f"{where(self.split, name)} is float64, and {effect}. Subtract a reference "
                    "value or take the differences in NumPy first, or enable jax_enable_x64. If "
                    "the rounding does no harm, cast the field with .astype('float32')."
                )

    def stack(self, examples: Sequence[Example], indices: np.ndarray) -> Batch:
        """Stacks examples into a batch. `indices` name them in errors."""

        def columns() -> Batch:
            return map_fields(lambda name, *values: self.column(name, values, indices), *examples)

        if _have_one_structure(examples):
            with contextlib.suppress(KeyError):
                return columns()
        examples = self._with_the_same_text(examples)
        expected = set(field_names(examples[0]))
        for example, index in zip(examples, indices, strict=True):
            if example is None or (found := set(field_names(example))) != expected:
                got = "is None" if example is None else f"has the fields {sorted(found)}"
                which = f" {sorted(expected)}" if any(expected) else ""
                raise UsageError(
                    f"{where(self.split, None, index)}: the example {got}, but every example "
                    f"must have the same fields{which}."
                )
        return columns()

    def _with_the_same_text(self, examples: Sequence[Example]) -> Sequence[Example]:
        """`examples`, with a blank in each field that holds only text, which some may lack."""
        if not all(isinstance(example, Mapping) for example in examples):
            return examples

        def is_text(key: object, value: object) -> bool:
            found: list[bool] = []
            map_fields(
                lambda name, x: found.append(name not in self._first and _is_text(x)), {key: value}
            )
            return all(found)

        keys = dict.fromkeys(key for example in examples for key in example)
        blanks = {}
        for key in keys:
            given = [x[key] for x in examples if x.get(key) is not None]
            if all(is_text(key, x) for x in given) and str(key) not in self._first:
                blanks[key] = "" if given else None
        return [{**example, **blanks} for example in examples]

    def column(self, name: str, values: Sequence[Any], indices: np.ndarray) -> np.ndarray:
        """Stacks one field's values. Missing ones become zeros, and are noted as a flaw."""
        kinds, unused = set(map(type, values)), np.empty(len(values), object)
        if name not in self._first and kinds == {type(None)}:
            self._note_absent(name, indices[0], None)
        if name in self._absent or (name not in self._first and kinds <= {str, bytes, type(None)}):
            return unused
        # An empty list may be one of text or of numbers.
        if list in kinds and all(x is None or _is_text(x) for x in values):
            if name not in self._first and (any(values) or name in self.left_out):
                return unused
            if any(values) and self._first[name][0] == (0,):
                self._flaws.setdefault(name, self._not_numeric(name))
                return np.zeros((len(values), 0), self._first[name][1])
        if any(is_instance(x, "PIL.Image", "Image") for x in values[:1]):
            self._note_modes(name, values, indices)
        with contextlib.suppress(ValueError):
            if is_numeric(array := stacked(values, kinds)):
                return array
        arrays = [self.as_array(value, name, i) for value, i in zip(values, indices, strict=True)]
        like = next(filter(is_numeric, arrays), None)
        if like is None and name not in self._first:
            if all(_is_missing(array) for array in arrays):
                self._note_absent(name, indices[0], values[0])
            return unused
        like = np.zeros(*self._first[name]) if like is None else like
        for row, (array, index) in enumerate(zip(arrays, indices, strict=True)):
            if _is_missing(array):
                self._flaws.setdefault(name, self._missing(name, index, values[row]))
                arrays[row] = np.zeros_like(like)
            elif not is_numeric(array):
                raise UsageError(
                    f"{where(self.split, name, index)}: {array.tolist()!r:.60} is not a number, "
                    "though other examples have numbers there. Fix or drop that example."
                )
            elif array.shape != like.shape:
                raise self._misshapen(name, index, array.shape, like.shape)
        return np.stack(arrays)

    def _note_modes(self, name: str, images: Sequence[Any], indices: np.ndarray) -> None:
        """Images of two modes may have one shape, though a palette's numbers are no greys."""
        first = self._modes.setdefault(name, images[0].mode)
        for image, index in zip(images, indices, strict=True):
            if (mode := getattr(image, "mode", first)) != first:
                self._flaws.setdefault(
                    name,
                    f"{where(self.split, name, index)}: the image has mode {mode!r}, but others "
                    f"have {first!r}, so their numbers mean different things. In a "
                    "meshfit.data.transform, use image.convert('RGB'), or np.asarray for a mask.",
                )

    def _not_numeric(self, name: str) -> str:
        return (
            f"{where(self.split, name)} is not numeric, so it is left out of the batches. "
            "Turn it into numbers with meshfit.data.transform."
        )

    def _note_absent(self, name: str, index: object, value: object) -> None:
        self._absent.add(name)
        self.left_out.setdefault(name, self._missing(name, index, value))

    def _missing(self, name: str, index: object, value: object) -> str:
        return (
            f"{where(self.split, name, index)}: {value!r:.60} is not a number: a value is missing. "
            "Fill it in with meshfit.data.transform, or drop that example."
        )

    def as_array(self, value: object, name: str, index: object) -> np.ndarray:
        if isinstance(value, np.ndarray):
            return np.asarray(value)
        refuse_dataclass(value, where(self.split, name, index))
        try:
            return np.asarray(value)
        except ValueError:
            if isinstance(value, list) and _is_text(value):
                return np.array("")
            raise UsageError(
                f"{where(self.split, name, index)}: its rows differ in length, so it is no array. "
                "Pad it in a meshfit.data.transform."
            ) from None

    def _misshapen(self, name: str, index: object, shape: tuple, expected: tuple) -> UsageError:
        return UsageError(
            f"{where(self.split, name, index)}: shape {shape} differs from {expected} in other "
            "examples. Resize or drop it with meshfit.data.transform, or pad with "
            "meshfit.data.pad_to_buckets."
        )

    def finish(self, batch: Batch, indices: np.ndarray, varying: bool = False) -> Batch:
        """Drops text and casts numbers. With `varying`, the first axis of a field may change."""
        dropped: list[str] = []

        def finish(name: str, array: np.ndarray | None) -> np.ndarray | None:
            if array is None:
                return None
            if name in self._absent or not is_numeric(array):
                dropped.append(name)
                self.left_out.setdefault(name, self._not_numeric(name))
                return None
            try:
                array = narrow(array, self.split, name, indices)
            except UsageError as error:
                self._flaws.setdefault(name, str(error))
                array = narrow(np.zeros_like(array), self.split, name, indices)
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
        batch = self._without_dicts_of_text(map_fields(finish, batch), dropped)
        if not jax.tree.leaves(batch):
            if self._absent:
                raise UsageError(self.left_out[min(self._absent)])
            raise UsageError(
                f"{where(self.split)} has no numeric field. Turn text into numbers with "
                "meshfit.data.transform."
            )
        if new := [name for name in dropped if name not in self._noticed]:
            self._noticed.update(new)
            notice(f"Left out of the batches, as it is not numeric: {some_of(map(repr, new))}.")
        return batch

    def _without_dicts_of_text(self, batch: Batch, dropped: list[str], prefix: str = "") -> Batch:
        """`batch` without the dicts whose fields were all `dropped`, as if they had been None."""
        if not (isinstance(batch, dict) and any(x.startswith(prefix) for x in dropped)):
            return batch
        kept = {}
        for key, value in batch.items():
            name = f"{prefix}{key}"
            value = self._without_dicts_of_text(value, dropped, f"{name}/")
            is_empty = isinstance(value, dict) and not value
            if is_empty and any(x.startswith(f"{name}/") for x in dropped):
                self.left_out.setdefault(name, self._not_numeric(name))
            else:
                kept[key] = value
        return kept


def _have_one_structure(values: Sequence[Any], name: str = "") -> bool:
    """Whether the dicts and tuples in `values` match in type and size. Keys are not compared."""
    first = values[0]
    if not (isinstance(first, Mapping) or _is_tuple(first, name)):
        return True
    if len(set(map(type, values))) > 1 or len(set(map(len, values))) > 1:
        return False
    keys = first if isinstance(first, Mapping) else range(len(first))
    inner = [key for key in keys if isinstance(first[key], Mapping | tuple)]
    try:
        return all(_have_one_structure([x[key] for x in values], str(key)) for key in inner)
    except KeyError:
        return False


def _is_missing(array: np.ndarray) -> bool:
    """Whether `array` is None, or numbers with a None among them."""
    if array.dtype != object:
        return False
    kinds = set(map(type, array.flat))
    return type(None) in kinds and kinds <= {type(None), bool, int, float}


def _is_text(value: object) -> bool:
    return all(map(_is_text, value)) if isinstance(value, list) else isinstance(value, str | bytes)
