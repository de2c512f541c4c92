"""Sequence packing: rows of one length, each made of several examples or pieces of them."""

import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from meshfit.configs import values
from meshfit.console import notice
from meshfit.data import corpus
from meshfit.data.arranging import Arrangement, Counts, fill_rows, pieces_of
from meshfit.data.batched import Dataset
from meshfit.data.corpus import Corpus
from meshfit.data.fields import is_numeric
from meshfit.data.sources import Source, open_indexable
from meshfit.data.texts import Texts, examples_at
from meshfit.errors import UsageError
from meshfit.trees import Example

_ADDED = ("segments", "positions")
# Part of a cached arrangement's name. Raise it when the same examples would be arranged otherwise.
_VERSION = 1
_READ_AT_ONCE = 64
_Arrays = dict[str, np.ndarray]


def pack(
    source: Dataset,
    length: int,
    *,
    truncate: bool = False,
    split: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> Source:
    """Packs the examples of `source`, dicts of equally long arrays, into rows of `length`.

    A row gains `segments`, which numbers its examples from 1, and `positions` within each. All
    fields are 0 on the padding. Every example is read once now.

    Args:
        source: Any with a length, such as one from `chat` or `documents`.
        length: The tokens in a row. A longer example is an error, unless one of the next is set.
        truncate: Cuts off the end of a longer example.
        split: Cuts a longer example into several, and loses no target.
        cache: A folder that keeps the tokens of `chat` or `documents`, for this and later starts.
    """
    length = values.read_argument("pack: length", length, values.whole(1, 2**24))
    if truncate and split:
        raise UsageError("pack: truncate drops the end of an example, and split keeps it. Set one.")
    long = "split" if split else "truncate" if truncate else "refuse"
    opened = open_indexable(source, "pack")
    if isinstance(opened.raw, Texts):
        examples, arrangement = _from_texts(opened, length, long, cache)
    else:
        examples = _Examples(opened)
        arrangement = _arrange(examples, length, long)
    counts = arrangement.counts
    if counts.cut and truncate:
        notice(f"pack cut {counts.cut:,} of {counts.examples:,} examples to {length} tokens.")
    if counts.dropped:
        what = "pieces of long examples, which had" if split else "of those, which were left with"
        notice(f"pack dropped {counts.dropped:,} {what} nothing to learn.")
    texts = opened.raw if isinstance(opened.raw, Texts) else None
    return Source(Rows(examples, arrangement, length, texts))


class _Examples:
    """The numeric fields of a source's examples, checked against the first's."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.corpus = source.raw if isinstance(source.raw, Corpus) else None
        # Then its lengths are known, and a piece can be read alone.
        self._untransformed = None if source.transforms else self.corpus
        self.first = {name: x[:1].copy() for name, x in self._arrays(source[0], 0).items()}
        if taken := [name for name in _ADDED if name in self.first]:
            raise UsageError(f"pack adds the field {taken[0]!r} itself. Drop or rename yours.")

    def place(self, index: int) -> str:
        return f"pack, index {self.corpus.owners[index] if self.corpus else index}"

    def _arrays(self, example: Example, index: int) -> _Arrays:
        if not isinstance(example, Mapping):
            raise UsageError(
                f"{self.place(index)}: the example is a {type(example).__name__}. Give a dict of "
                "arrays, such as {'inputs': ..., 'targets': ...}."
            )
        try:
            arrays = {name: np.asarray(value) for name, value in example.items()}
        except ValueError:
            raise UsageError(f"{self.place(index)}: a field's rows differ in length.") from None
        arrays = {name: array for name, array in arrays.items() if is_numeric(array)}
        lengths = {array.shape[:1] for array in arrays.values()}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise UsageError(
                f"{self.place(index)}: the numeric fields are {_describe(arrays)}. Each needs one "
                "entry for each token, and at least one. Tokenise text with meshfit.data.documents "
                "or chat, and drop other fields with meshfit.data.transform."
            )
        return arrays

    def _checked(self, example: Example, index: int) -> tuple[_Arrays, int]:
        arrays, first = self._arrays(example, index), self.first
        if arrays.keys() != first.keys() or not all(
            x.shape[1:] == first[name].shape[1:]
            and (x.dtype == first[name].dtype or np.array_equal(x, x.astype(first[name].dtype)))
            for name, x in arrays.items()
        ):
            raise UsageError(
                f"{self.place(index)}: the fields are {_describe(arrays)}, but the first example "
                f"has {_describe(self._arrays(self.source[0], 0))}. Give all the same fields and "
                "dtypes."
            )
        return arrays, len(next(iter(arrays.values())))

    def piece(self, index: int, start: int, total: int, length: int) -> _Arrays:
        """Up to `length` tokens from `start` on, of an example that has `total`."""
        if self._untransformed:
            return self._untransformed.piece(index, start, length)
        arrays, count = self._checked(self.source[index], index)
        if count != total:
            raise UsageError(
                f"{self.place(index)}: the example had {total} tokens, and now has {count}. The "
                "source must give the same example each time."
            )
        return {name: x[start : start + length] for name, x in arrays.items()}

    def lengths(self) -> np.ndarray:
        if self._untransformed:
            return self._untransformed.lengths()
        lengths = np.empty(len(self.source), np.int64)
        for start in range(0, len(lengths), _READ_AT_ONCE):
            indices = range(start, min(start + _READ_AT_ONCE, len(lengths)))
            for index, example in zip(indices, examples_at(self.source, indices), strict=True):
                lengths[index] = self._checked(example, index)[1]
        return lengths

    def teach(self, pieces: np.ndarray, length: int) -> np.ndarray:
        """Whether each piece has a token with a weight, and a target that is not negative."""
        found = np.ones(len(pieces), bool)
        if self._untransformed and self._untransformed.weights is None:
            return found
        last, is_learned = None, np.empty(0, bool)
        for i in np.flatnonzero(pieces[:, 2] > length).tolist():
            index, start, total = pieces[i].tolist()
            if index != last:
                arrays, last = self.piece(index, 0, total, total), index
                tests = [x != 0 for name, x in arrays.items() if name == "weights"]
                tests += [
                    x >= 0
                    for name, x in arrays.items()
                    if name == "targets" and x.dtype.kind == "i"
                ]
                is_learned = np.all(
                    [np.ones(total), *(x.reshape(total, -1).any(1) for x in tests)], 0
                )
            found[i] = is_learned[start : start + length].any()
        return found


def _describe(arrays: Mapping[str, np.ndarray]) -> str:
    return ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in arrays.items()) or "none"


def _from_texts(
    source: Source, length: int, long: str, cache: str | os.PathLike[str] | None
) -> tuple[_Examples, Arrangement]:
    """Tokenises a source from `chat` or `documents`, and arranges its sequences."""
    if cache and "://" in str(cache):
        raise UsageError(
            f"pack: cache={cache} cannot be memory-mapped. Give a folder on a disk or a mounted "
            "file system."
        )
    texts, folder = source.raw, Path(cache).expanduser().absolute() if cache else None
    with _explaining(folder):
        tokens = corpus.cached(texts, folder) if folder else corpus.in_memory(texts)
        if not tokens:
            raise UsageError(
                f"pack: none of the {len(texts):,} examples has anything to learn: each text is "
                "empty, or each answer has weight 0."
            )
        if empty := tokens.journal.empty:
            notice(
                f"pack dropped {empty:,} of {len(texts):,} examples, which have nothing to learn."
            )
        examples = _Examples(Source(tokens, source.transforms))
        if source.transforms or not tokens.folder:
            return examples, _arrange(examples, length, long)
        file = tokens.folder / f"rows-{_VERSION}-{length}-{long}"
        if not Arrangement.load(file):
            with corpus.locked(file):
                if not Arrangement.load(file):
                    _arrange(examples, length, long).save(file)
    arrangement = Arrangement.load(file)
    assert arrangement
    return examples, arrangement


@contextlib.contextmanager
def _explaining(cache: Path | None) -> Iterator[None]:
    """Words a failure to write `cache`. One that names another file is the source's own."""
    try:
        yield
    except OSError as error:
        file = Path(error.filename or cache or "")
        if not (
            cache and error.errno and (file.is_relative_to(cache) or cache.is_relative_to(file))
        ):
            raise
        raise UsageError(f"pack: cache={cache} cannot be written: {error}.") from None


def _arrange(examples: _Examples, length: int, long: str) -> Arrangement:
    """`long` is what to do with an example over `length`: "refuse", "truncate" or "split"."""
    lengths = examples.lengths()
    over = np.flatnonzero(lengths > length)
    if len(over) and long == "refuse":
        raise UsageError(
            f"{examples.place(over[0])}: the example has {lengths[over[0]]} tokens, and a row "
            f"holds {length} (too long: {len(over)} of {len(lengths)}). Raise length to "
            f"{lengths.max()}, drop them, or set split=True or truncate=True."
        )
    pieces = pieces_of(lengths, length, long == "split")
    count, pieces = len(pieces), pieces[examples.teach(pieces, length)]
    if not len(pieces):
        raise UsageError(
            f"pack: cut to {length} tokens, none of the {len(lengths):,} examples has anything "
            f"left to learn. Raise length; the longest has {lengths.max()} tokens."
        )
    order, bounds = fill_rows(np.minimum(pieces[:, 2] - pieces[:, 1], length), length)
    numbers = np.concatenate([pieces[order].ravel(), bounds])
    tokens = examples.corpus.journal.checksums if examples.corpus else ()
    checksum = zlib.crc32(numbers.data, zlib.crc32(repr([length, *tokens]).encode()))
    counts = Counts(
        len(lengths), len(over), count - len(pieces), len(pieces), len(bounds) - 1, checksum
    )
    return Arrangement(counts, numbers)


class Rows:
    """The dataset behind `pack`. It assembles each row as it is read.

    Attributes:
        counts: Those of the arrangement. Its checksum changes if the rows' sizes or tokens do.
        texts: What the tokens were made from, if `chat` or `documents` made them.
    """

    def __init__(
        self, examples: _Examples, arrangement: Arrangement, length: int, texts: Texts | None
    ) -> None:
        self._examples, self._arrangement, self._length = examples, arrangement, length
        self.counts, self.texts = arrangement.counts, texts

    def __reduce__(self) -> tuple[object, ...]:
        return Rows, (
            self._examples,
            self._arrangement,
            self._length,
            None,
        )  # Workers need no text.

    def __len__(self) -> int:
        return self.counts.rows

    def __getitem__(self, index: int) -> _Arrays:
        length, first = self._length, self._examples.first
        row = {name: np.zeros((length, *x.shape[1:]), x.dtype) for name, x in first.items()}
        row |= {name: np.zeros(length, np.int32) for name in _ADDED}
        used = 0
        for segment, piece in enumerate(self._arrangement.pieces_of(range(len(self))[index]), 1):
            member, start, total = piece
            count = min(total - start, length)
            for name, array in self._examples.piece(member, start, total, length).items():
                row[name][used : used + count] = array
            row["segments"][used : used + count] = segment
            row["positions"][used : used + count] = np.arange(count)
            used += count
        return row
