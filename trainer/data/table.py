"""A source made of whole arrays, which NumPy can index a batch at a time."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from meshfit.console import notice
from meshfit.data.fields import is_numeric, map_fields, narrow, where
from meshfit.errors import UsageError
from meshfit.trees import Batch, Example, PyTree, total_bytes
from meshfit.units import format_bytes


def is_table(source: object) -> bool:
    return isinstance(source, Mapping | tuple | np.ndarray | jax.Array) or hasattr(source, "iloc")


def to_host(source: PyTree, split: str) -> PyTree:
    """`source` with NumPy arrays in place of any JAX arrays."""
    if not isinstance(source, Mapping | tuple | jax.Array):
        return source
    held: list[jax.Array] = []

    def fetch(_: str, column: object) -> object:
        if isinstance(column, jax.Array):
            held.append(column)
            return np.array(column)
        return column

    copied = map_fields(fetch, source)
    if not held:
        return source
    notice(
        f"{where(split)} is made of JAX arrays ({format_bytes(total_bytes(held))} on "
        f"{min(held[0].devices(), key=lambda d: d.id)}), so it is read from a copy on the host. "
        "To free the device, delete your references to them, or build the data with NumPy."
    )
    return copied


class Table:
    """Columns of equal length, from an array, a dict or tuple of arrays, or a data frame.

    Attributes:
        overflows: For each column with an integer that JAX's dtype cannot hold, the error.
    """

    def __init__(self, source: PyTree, split: str) -> None:
        if hasattr(source, "iloc") and hasattr(source, "columns"):
            source = {name: source[name] for name in source.columns}
        lengths: dict[str, int] = {}
        self.overflows: dict[str, str] = {}

        def read(name: str, value: object) -> np.ndarray | None:
            if value is None and isinstance(source, tuple):  # As a graph's absent features are.
                return None
            column = _as_column(value)
            if not column.ndim:
                raise UsageError(
                    f"{where(split, name)} is one {type(value).__name__}, not a column. Give an "
                    "array with one row per example."
                )
            lengths[name] = len(column)
            # Files are checked as they are read; reading all of one now would take too long.
            if column.dtype.kind in "iu" and column.size and not isinstance(value, np.memmap):
                for spot in (column.argmin(), column.argmax()):
                    row = spot // (column.size // len(column))
                    try:
                        narrow(column[row : row + 1], split, name, [row])
                    except UsageError as error:
                        self.overflows[name] = str(error)
            return column

        self.columns = map_fields(read, to_host(source, split))
        self._length = min(lengths.values(), default=0)
        self._rows: np.ndarray | None = None
        short, long = (f(lengths, key=lengths.__getitem__, default="") for f in (min, max))
        if lengths and lengths[short] != lengths[long]:
            raise UsageError(
                f"{where(split, short, lengths[short])}: the column ends here, at "
                f"{lengths[short]} rows, but {long!r} has {lengths[long]}. Give every column one "
                "row per example."
            )
        # Rows that differ in shape have to be looked at one by one.
        self.is_regular = all(
            is_numeric(column) or not column.size or isinstance(column.flat[0], str | bytes)
            for column in jax.tree.leaves(self.columns)
        )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Example:
        row = index if self._rows is None else self._rows[index]
        return self._each(lambda column: column[row])

    def take(self, indices: np.ndarray) -> Batch:
        rows = indices if self._rows is None else self._rows[indices]
        return self._each(lambda column: _take(column, rows))

    def select(self, indices: np.ndarray | range) -> "Table":
        """A table of the rows at `indices`, which shares this one's columns."""
        table = copy.copy(self)
        table._rows = np.asarray(indices) if self._rows is None else self._rows[indices]
        table._length, table.overflows = len(indices), {}  # Its own are found as it is read.
        return table

    def _each(self, pick: Callable[[np.ndarray], np.ndarray]) -> PyTree:
        return map_fields(lambda _, x: None if x is None else pick(x), self.columns)


def _take(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    # `take` is the faster, but would first copy the whole of a strided array.
    return column.take(indices, 0) if column.flags.c_contiguous else column[indices]


def _as_column(value: Any) -> np.ndarray:
    if isinstance(value, list) and value and isinstance(value[0], str | bytes):
        return np.fromiter(value, object, len(value))  # Not padded to the longest text.
    try:
        return np.asarray(value)
    except ValueError:
        return np.fromiter(value, object, len(value))
