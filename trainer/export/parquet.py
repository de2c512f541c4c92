"""Writes outputs as a Parquet table, a few batches at a time."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshfit import trees
from meshfit.errors import UsageError
from meshfit.store import absolute, store_of

_BYTES_IN_A_GROUP = 16 * 2**20


def write_parquet(batches: Iterable[Any], out: str) -> int:
    """Returns the number of rows. `out` is replaced only once all of them are written."""
    import pyarrow.parquet as pq

    path, store, rows = absolute(out), store_of(out), 0
    if store.names(path):
        raise UsageError(f"--out {out} is a folder. Name a file.")
    try:
        store.make_folder(path.parent)
        beside = store.local_path(path.parent)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as folder:
            with contextlib.ExitStack() as stack:
                partial, writer = Path(folder, path.name), None
                for table in _groups(batches):
                    writer = writer or stack.enter_context(pq.ParquetWriter(partial, table.schema))
                    writer.write_table(table)
                    rows += len(table)
            store.upload(partial, path)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise UsageError(f"--out {out} cannot be written: {cause}.") from None
    return rows


def _groups(batches: Iterable[Any]) -> Iterator[Any]:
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
    """Axes after the first become nested lists, whose lengths may differ from batch to batch."""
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
