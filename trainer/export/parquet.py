"""Writes outputs as a Parquet table, a few batches at a time."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshfit import trees
from meshfit.errors import UsageError
from meshfit.export.owning import Claim
from meshfit.export.writing import replace_file
from meshfit.trees import Batch

_BYTES_IN_A_GROUP = 16 * 2**20


def write_parquet(batches: Iterable[Batch], out: str, claim: Claim) -> int:
    """Writes `batches` to `out`, which is replaced only at the end. Returns the number of rows."""
    import pyarrow.parquet as pq

    def write(file: Path) -> int:
        writer, rows = None, 0
        with contextlib.ExitStack() as stack:
            for table in _row_groups(batches):
                writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table)
                rows += len(table)
            assert writer  # An empty split has been refused.
            writer.add_key_value_metadata({"meshfit": claim.stamp})
        return rows

    return replace_file(out, claim, write)


def _row_groups(batches: Iterable[Batch]) -> Iterator[Any]:
    import pyarrow as pa

    held, size = [], 0
    for batch in batches:
        columns = {name or "output": _column(name, x) for name, x in trees.named(batch).items()}
        held.append(pa.table(columns))
        if (size := size + held[-1].nbytes + 1024) >= _BYTES_IN_A_GROUP:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _column(name: str, array: np.ndarray) -> Any:
    """Converts an array to an Arrow column. Axes after the first become nested lists."""
    import pyarrow as pa

    if array.dtype.kind == "c":
        raise UsageError(f"The output {name!r} is complex. Return its two parts separately.")
    if array.dtype.kind not in "biu" and array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    column = pa.array(array.ravel())
    for axis in reversed(range(1, array.ndim)):
        starts = np.arange(np.prod(array.shape[:axis]) + 1) * array.shape[axis]
        column = pa.ListArray.from_arrays(pa.array(starts, pa.int32()), column)
    return column
