"""Sequence packing: rows of one length, each made of several whole examples."""

import bisect
import hashlib
import io
import zipfile
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from etils import epath

from meshfit.cluster import hosts
from meshfit.configs import values
from meshfit.console import notice
from meshfit.data.conversations import Conversations
from meshfit.data.fields import is_numeric
from meshfit.data.sources import Dataset, Source, open_indexable
from meshfit.errors import UsageError
from meshfit.store import absolute, store_of

_ADDED = ("segments", "positions")
# Part of a cache file's name. Raise it when the same examples would be arranged differently.
_VERSION = 1


class _Plan(NamedTuple):
    """Which examples go into which row."""

    lengths: np.ndarray  # Of each example, before any truncation.
    order: np.ndarray  # The examples, row after row.
    bounds: np.ndarray  # Where in `order` each row begins, and the last one ends.


def pack(
    source: Dataset, length: int, *, truncate: bool = False, cache: epath.PathLike | None = None
) -> Source:
    """Packs the examples of `source`, dicts of equally long arrays, into rows of `length`.

    A row gains `segments`, which numbers its examples from 1, and `positions` within each. All
    fields are 0 on the padding. A longer example is an error, or with `truncate` is cut. Every
    example is read once now, for its length, unless the folder `cache` has the arrangement.
    """
    length = values.read_argument("pack: length", length, values.whole(1, 2**24))
    examples = _Examples(open_indexable(source, "pack"))
    plan = _cached(examples, length, cache) if cache else _arrange(examples.lengths(), length)
    if len(long := np.flatnonzero(plan.lengths > length)):
        if not truncate:
            raise UsageError(
                f"pack, index {long[0]}: the example has {plan.lengths[long[0]]} tokens, and a row "
                f"holds {length} (too long: {len(long)} of {len(plan.lengths)}). Raise length to "
                f"{plan.lengths.max()}, drop them, or set truncate=True."
            )
        notice(f"pack cut {len(long)} of {len(plan.lengths)} examples to {length} tokens.")
    return Source(_Rows(examples, plan, length))


class _Examples:
    """The numeric fields of a source's examples, checked against the first's."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.first = self._arrays(0)
        if taken := [name for name in _ADDED if name in self.first]:
            raise UsageError(f"pack adds the field {taken[0]!r} itself. Drop or rename yours.")

    def _arrays(self, index: int) -> dict[str, np.ndarray]:
        example = self.source[index]
        if not isinstance(example, Mapping):
            raise UsageError(
                f"pack, index {index}: the example is a {type(example).__name__}. Give a dict of "
                "arrays, such as {'inputs': ..., 'targets': ...}."
            )
        try:
            arrays = {name: np.asarray(value) for name, value in example.items()}
        except ValueError:
            raise UsageError(f"pack, index {index}: a field's rows differ in length.") from None
        arrays = {name: array for name, array in arrays.items() if is_numeric(array)}
        lengths = {array.shape[:1] for array in arrays.values()}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise UsageError(
                f"pack, index {index}: the numeric fields are {_describe(arrays)}. Each needs one "
                "entry for each token, and at least one. Tokenise text, and drop other fields, "
                "with meshfit.data.transform."
            )
        return arrays

    def read(self, index: int) -> tuple[dict[str, np.ndarray], int]:
        arrays, first = self._arrays(index), self.first
        if arrays.keys() != first.keys() or not all(
            x.shape[1:] == first[name].shape[1:]
            and (x.dtype == first[name].dtype or np.array_equal(x, x.astype(first[name].dtype)))
            for name, x in arrays.items()
        ):
            raise UsageError(
                f"pack, index {index}: the fields are {_describe(arrays)}, but the first example "
                f"has {_describe(first)}. Give all the same fields and dtypes."
            )
        return arrays, len(next(iter(arrays.values())))

    def lengths(self) -> np.ndarray:
        return np.fromiter((self.read(i)[1] for i in range(len(self.source))), np.int64)


def _describe(arrays: Mapping[str, np.ndarray]) -> str:
    return ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in arrays.items()) or "none"


def _arrange(lengths: np.ndarray, length: int) -> _Plan:
    """Fills each row greedily with the longest remaining example that fits, until none does."""
    waiting: dict[int, list[int]] = {}
    for index in reversed(range(len(lengths))):
        waiting.setdefault(min(int(lengths[index]), length), []).append(index)
    sizes, order, bounds = sorted(waiting), list[int](), [0]
    while sizes:
        room = length
        while place := bisect.bisect_right(sizes, room):
            size = sizes[place - 1]
            order.append(waiting[size].pop())
            room -= size
            if not waiting[size]:
                del sizes[place - 1]
        bounds.append(len(order))
    return _Plan(lengths, np.array(order), np.array(bounds))


def _cached(examples: _Examples, length: int, folder: epath.PathLike) -> _Plan:
    """Loads or saves the arrangement in `folder`, under a digest of everything that decides it."""
    source, lengths = examples.source, None
    if isinstance(source.raw, Conversations) and not source.transforms:
        digest = source.raw.digest()
    else:  # Only reading them tells whether they have changed.
        lengths = examples.lengths()
        digest = hashlib.sha256(lengths.tobytes()).hexdigest()
    file = absolute(folder) / f"pack-{_VERSION}-{length}-{digest[:32]}.npz"
    try:
        with zipfile.ZipFile(io.BytesIO(file.read_bytes())) as archive:
            return _Plan(*(np.load(io.BytesIO(archive.read(f"{n}.npy"))) for n in _Plan._fields))
    except (OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError):
        plan = _arrange(examples.lengths() if lengths is None else lengths, length)
    if not (hosts.is_lead() or store_of(file).local_path(file)):
        return plan  # A bucket takes one write a second to a name.
    np.savez(content := io.BytesIO(), **plan._asdict())
    try:
        store_of(file).make_folder(file.parent)
        file.write_bytes(content.getvalue())  # A torn file fails its checksum, and is made again.
    except OSError as error:
        raise UsageError(f"pack: cache={folder} cannot be written: {error}.") from None
    return plan


class _Rows:
    """The dataset behind `pack`. It assembles each row as it is read."""

    def __init__(self, examples: _Examples, plan: _Plan, length: int) -> None:
        self._examples, self._plan, self._length = examples, plan, length

    def __len__(self) -> int:
        return len(self._plan.bounds) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        plan, index, first = self._plan, range(len(self))[index], self._examples.first
        row = {name: np.zeros((self._length, *x.shape[1:]), x.dtype) for name, x in first.items()}
        row |= {name: np.zeros(self._length, np.int32) for name in _ADDED}
        start, members = 0, plan.order[plan.bounds[index] : plan.bounds[index + 1]].tolist()
        for segment, member in enumerate(members, 1):
            arrays, count = self._examples.read(member)
            if count != plan.lengths[member]:
                raise UsageError(
                    f"pack, index {member}: the example had {plan.lengths[member]} tokens, and now "
                    f"has {count}. The source must give the same example each time."
                )
            count = min(count, self._length)
            arrays |= {"segments": np.full(count, segment), "positions": np.arange(count)}
            for name, array in arrays.items():
                row[name][start : start + count] = array[:count]
            start += count
        return row
