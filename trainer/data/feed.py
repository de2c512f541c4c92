"""Checks the batches of a user's own loop, and puts them on the devices."""

import zlib

import jax
import numpy as np

from meshfit import trees
from meshfit.cluster import hosts
from meshfit.data.fields import Fields, is_numeric, map_fields, narrow, refuse_dataclass
from meshfit.data.shards import Shards
from meshfit.errors import UsageError
from meshfit.trees import Batch, Example

_BATCHES_BETWEEN_COMPARISONS = 100
_Shapes = dict[str, tuple[tuple[int, ...], np.dtype]]  # Of one row, by field.


class Feed:
    """Takes the batches given to `run.train_on`, which must all be shaped like the first."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._rows = shards, shards.padded_rows(shards.batch_size)
        self._indices = np.arange(shards.batch_size)
        self._expected: _Shapes = {}
        self._count = 0
        self.fields = Fields("train", set())

    def check(self, batch: Batch) -> Batch:
        """Checks `batch`, and returns it as NumPy arrays in the dtypes that JAX will use."""
        arrays: dict[str, np.ndarray] = {}
        batch = map_fields(self._array, batch)
        self.fields.sample(batch, 1)
        batch = map_fields(
            lambda n, x: arrays.setdefault(n, narrow(x, "train", n, self._indices)), batch
        )
        found = {name: (x.shape[1:], x.dtype) for name, x in arrays.items()}
        if not found:
            raise UsageError("train_on: the batch has no field. Give a dict of arrays.")
        if self._expected and found != self._expected:
            raise UsageError(f"train_on: {_difference(found, self._expected)}.")
        if hosts.count() > 1 and self._count % _BATCHES_BETWEEN_COMPARISONS == 0:
            _require_agreement(arrays)
        self._count += 1
        return batch

    def _array(self, name: str, value: object) -> np.ndarray:
        what = f"train_on: the field {name!r}" if name else "train_on: the batch"
        size = len(self._indices)
        refuse_dataclass(value, what)
        try:
            array = np.asarray(value)
        except ValueError:
            raise UsageError(f"{what} has rows that differ in length. Pad them.") from None
        if not is_numeric(array):
            raise UsageError(f"{what} is {array.dtype}, not numbers. Leave it out.")
        if array.shape[:1] != (size,):
            raise UsageError(
                f"{what} has shape {array.shape}, but batch_size={size}. Give it {size} rows, "
                "which is the whole batch, on every host."
            )
        return array

    def accept(self, example: Example) -> None:
        """Records `example`'s fields, shapes and dtypes, which `check` requires from now on."""
        self._expected = {name: (x.shape, x.dtype) for name, x in trees.named(example).items()}

    def place(self, batch: Batch) -> Batch:
        """Puts a copy of `batch` on the devices, so that the user may refill its arrays."""
        return self._shards.place(jax.tree.map(lambda x: x.take(self._rows, 0), batch))


def _difference(found: _Shapes, expected: _Shapes) -> str:
    name = next(n for n in found | expected if found.get(n) != expected.get(n))
    now, first = (
        f"{fields[name][1]}{list(fields[name][0])} in each row" if name in fields else "absent"
        for fields in (found, expected)
    )
    return f"the field {name!r} is {now}, but was {first} in the first batch. Make them agree"


def _require_agreement(arrays: dict[str, np.ndarray]) -> None:
    first, *others = hosts.exchange({n: zlib.crc32(x.tobytes()) for n, x in arrays.items()})
    for host, other in enumerate(others, start=1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UsageError(
                f"train_on: the field {names[0]!r} differs between hosts 0 and {host}. Give every "
                "host the same whole batch; each uses only its own rows."
            )
