"""Writes outputs as a Parquet table, a few batches at a time."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshfit import trees
from meshfit.data.keeping import Kept, as_array
from meshfit.errors import UsageError
from meshfit.export.owning import Claim
from meshfit.export.writing import replace_file
from meshfit.trees import Batch

_BYTES_IN_A_GROUP = 16 * 2**20


def write_parquet(batches: Iterable[tuple[Batch, Kept]], out: str, claim: Claim) -> int:
    """Writes outputs and kept fields to `out`, which is replaced only at the end.

    Returns the number of rows.
    """
    import pyarrow.parquet as pq

    def write(file: Path) -> int:
        writer, rows = None, 0
        with contextlib.ExitStack() as stack:
            for table in _row_groups(batches):
                if not (writer and writer.schema.equals(table.schema)):
                    # A kept field has shown its type late, so what is written must be widened.
                    stack.close()
                    earlier = writer and file.rename(file.with_name(f"{file.name}.earlier"))
                    writer = stack.enter_context(pq.ParquetWriter(file, table.schema))
                    if earlier:
                        _copy(earlier, writer)
                writer.write_table(table)
                rows += len(table)
            assert writer  # An empty split has been refused.
            writer.add_key_value_metadata({"meshfit": claim.stamp})
        return rows

    return replace_file(out, claim, write)


def _copy(file: Path, writer: Any) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetFile(file) as earlier:
        for group in range(earlier.num_row_groups):
            writer.write_table(_cast(earlier.read_row_group(group), writer.schema))
    file.unlink()


def _row_groups(batches: Iterable[tuple[Batch, Kept]]) -> Iterator[Any]:
    """Tables of a few batches each, with types that also hold every earlier table's values."""
    import pyarrow as pa

    held, size, schema = [], 0, None
    for outputs, kept in batches:
        held.append(table := _table(outputs, kept))
        if schema is None or not schema.equals(table.schema):
            schema = pa.schema(map(_wider, schema or table.schema, table.schema))
        if (size := size + table.nbytes + 1024) >= _BYTES_IN_A_GROUP:
            yield pa.concat_tables(_cast(table, schema) for table in held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(_cast(table, schema) for table in held)


def _table(outputs: Batch, kept: Kept) -> Any:
    import pyarrow as pa

    columns = {name: _kept_column(name, values) for name, values in kept.items()}
    for path, array in jax.tree.flatten_with_path(outputs)[0]:
        if (name := trees.name_of(path) or "output") in columns:
            raise UsageError(
                f"Two columns would be named {name!r}, since nested keys are joined with slashes. "
                "Rename one in outputs()."
            )
        columns[name] = _column(name, array)
    return pa.table(columns)


@contextlib.contextmanager
def _as_one_column(name: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OverflowError) as error:
        raise UsageError(
            f"The field {name!r} cannot be kept in one Parquet column ({error!s:.200}). Give it "
            "numbers or text, of one type."
        ) from None


def _wider(old: Any, new: Any) -> Any:
    """The field that holds the values of two fields of one name."""
    import pyarrow as pa

    if {old.type, new.type} == {pa.int64(), pa.uint64()}:  # Only large ids are unsigned.
        return old.with_type(pa.uint64())
    with _as_one_column(old.name):
        schemas = [pa.schema([old]), pa.schema([new])]
        return pa.unify_schemas(schemas, promote_options="permissive")[0]


def _cast(table: Any, schema: Any) -> Any:
    import pyarrow as pa

    columns = []
    for field in schema:
        with _as_one_column(field.name):
            columns.append(table[field.name].cast(field.type))
    return pa.table(columns, schema=schema)


def _kept_column(name: str, values: list[Any]) -> Any:
    import pyarrow as pa

    array = as_array(values)
    if array.dtype != object:
        return _column(name, array)
    values = [x.tolist() if hasattr(x, "tolist") else x for x in values]
    with _as_one_column(name):
        try:
            return pa.array(values, from_pandas=True)
        except OverflowError:
            return pa.array(values, pa.uint64())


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
