"""Reads many examples of a dataset at once, by the fastest way that it offers."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from meshfit.trees import Example

# A `Source`, arrays, anything with `__len__` and `__getitem__`, or an iterable that can restart.
Dataset: TypeAlias = Any
# By name: an array with a row for each example, or a list of values that are not all alike.
Columns: TypeAlias = dict[str, np.ndarray | list[object]]


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is of an optional library's class. The library is not imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def is_datasets_table(raw: Dataset) -> bool:
    """Whether `raw` is a `datasets.Dataset`, and no subclass that may read its rows otherwise."""
    return is_instance(raw, "datasets", "Dataset") and type(raw).__module__.startswith("datasets.")


def read_many(raw: Dataset, indices: Sequence[int]) -> list[Example]:
    """The examples at `indices`, through `__getitems__` if the dataset has it."""
    is_table = is_datasets_table(raw)  # Formatted for pandas, its one row would be a whole frame.
    if len(indices) > (0 if is_table else 1) and _reads_in_batches(type(raw)):
        # A table reads a range as one slice.
        examples = raw.__getitems__(indices if is_table else list(indices))
        # Some return a finished batch instead, for a collate function of their own.
        if isinstance(examples, list) and len(examples) == len(indices):
            return examples
    return [raw[index] for index in indices]


def _reads_in_batches(kind: type) -> bool:
    """An inherited `__getitems__` does not count if it would bypass a subclass's `__getitem__`."""
    for members in map(vars, kind.__mro__):
        if "__getitems__" in members or "__getitem__" in members:
            return callable(members.get("__getitems__"))
    return False


class Subset:
    """The examples of the dataset `raw` at `indices`."""

    def __init__(self, raw: Dataset, indices: np.ndarray | range) -> None:
        self.raw, self.indices = raw, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Example:
        return self.raw[int(self.indices[index])]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        return read_many(self.raw, self.inner(indices))

    def inner(self, indices: Sequence[int]) -> list[int]:
        return [int(self.indices[index]) for index in indices]


def innermost(raw: Dataset) -> Dataset:
    """The dataset that `raw` is a subset of, or else `raw`."""
    return innermost(raw.raw) if isinstance(raw, Subset) else raw


def unformatted(raw: Dataset) -> Dataset:
    """`raw` with its values as they are stored, if it is a `datasets` table formatted as arrays.

    Such a format turns a column of integers with a gap into floats, and the gap into a NaN.
    """
    if isinstance(raw, Subset):
        return Subset(unformatted(raw.raw), raw.indices)
    if not is_datasets_table(raw) or (form := raw.format)["type"] in (None, "custom"):
        return raw
    return raw.with_format(None, form["columns"], form["output_all_columns"])


def column_reader(raw: Dataset) -> Callable[[list[int]], Columns] | None:
    """For a `datasets` table of numbers and text, a function that reads rows straight from Arrow.

    Other tables need decoding or the user's formatting, and give None.
    """
    if isinstance(raw, Subset):
        read = column_reader(raw.raw)
        return read and (lambda indices: read(raw.inner(indices)))
    if not is_datasets_table(raw):
        return None
    form = raw.format
    names = raw.column_names if form["output_all_columns"] else form["columns"]
    if form["type"] not in (None, "numpy", "torch") or form["format_kwargs"]:
        return None
    if not all(_is_plain(raw.features[name]) for name in names):
        return None
    table = raw.with_format("arrow")

    def read_columns(indices: list[int]) -> Columns:
        rows = table[indices]
        return {name: _from_arrow(rows[name]) for name in names}

    return read_columns


def _is_plain(feature: object) -> bool:
    if hasattr(feature, "feature"):  # A list.
        return _is_plain(feature.feature)
    return any(is_instance(feature, "datasets", name) for name in ("Value", "ClassLabel"))


def _from_arrow(column: Any) -> np.ndarray | list[object]:
    import pyarrow as pa

    kind = column.type
    while hasattr(kind, "value_type"):  # A list.
        kind = kind.value_type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return np.empty(len(column), object)  # Text is left out of a batch.
    values, shape = column.combine_chunks(), [len(column)]
    while hasattr(values, "flatten") and not values.null_count and len(values):
        lengths = values.value_lengths().to_numpy()
        if (lengths != lengths[0]).any():
            return column.to_pylist()
        values, shape = values.flatten(), [*shape, lengths[0]]
    if values.null_count or not pa.types.is_primitive(values.type):
        return column.to_pylist()
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if array.dtype.kind not in "iuf":
        return array
    # As wide as Python's numbers, which a row has, would become: sums of bytes must not wrap.
    wide = np.dtype(float if array.dtype.kind == "f" else int)
    fitting = (
        x for x in (jax.dtypes.canonicalize_dtype(wide), wide) if np.can_cast(array.dtype, x)
    )
    return array.astype(next(fitting, array.dtype), copy=False)
