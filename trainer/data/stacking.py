"""Stacks the values of one field into an array, while other threads go on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_LARGE_BYTES = 2**13


def stacked(values: Sequence[Any], kinds: set[type]) -> np.ndarray:
    """`np.stack` of `values`, whose types are `kinds`. A ValueError if their shapes differ."""
    if not all(issubclass(kind, np.ndarray | np.generic | int | float | list) for kind in kinds):
        values, kinds = [np.asarray(value) for value in values], {np.ndarray}
    first = values[0]
    is_large = all(issubclass(kind, np.ndarray) for kind in kinds) and first.nbytes >= _LARGE_BYTES
    if (
        not is_large
        or first.dtype.kind not in "biuf"
        or len({(x.dtype, x.shape) for x in values}) > 1
    ):
        return np.array(values)
    import pyarrow as pa

    # NumPy takes the GIL back after each row, and so keeps waiting for the loop. Arrow copies all
    # at once, into pooled memory that is aligned as a CPU device needs to use it in place.
    buffers = [pa.py_buffer(np.ascontiguousarray(x)) for x in values]
    rows = [pa.Array.from_buffers(pa.uint8(), first.nbytes, [None, x], 0) for x in buffers]
    joined = np.frombuffer(pa.concat_arrays(rows).buffers()[1], first.dtype)
    return joined[: len(values) * first.size].reshape(len(values), *first.shape)
