"""Decides which pieces of which examples go into which packed row. Stored runs rely on it."""

import bisect
import collections
import dataclasses
import json
from pathlib import Path

import numpy as np

from meshfit.data.corpus import mapped, write_whole

_INDEX = np.dtype("<i8")


@dataclasses.dataclass(frozen=True)
class Counts:
    """What an arrangement has, and what was done to the examples for it."""

    examples: int
    cut: int  # Examples that were too long.
    dropped: int  # Pieces of those with nothing to learn.
    pieces: int
    rows: int
    checksum: int


class Arrangement:
    """The pieces of each row, in memory or mapped from a file.

    A *piece* is the index of an example, where in it the piece starts, and the example's length.
    """

    def __init__(self, counts: Counts, numbers: np.ndarray | Path) -> None:
        """`numbers` are the pieces, row after row, and then the bounds of the rows among them."""
        self.counts, self._arguments = counts, (counts, numbers)
        if isinstance(numbers, Path):
            numbers = mapped(numbers, _INDEX, 3 * counts.pieces + counts.rows + 1)
        self._numbers = numbers

    def __reduce__(self) -> tuple[object, ...]:
        return Arrangement, self._arguments

    def pieces_of(self, row: int) -> list[list[int]]:
        start, stop = 3 * self._numbers[3 * self.counts.pieces + row :][:2]
        return self._numbers[start:stop].reshape(-1, 3).tolist()

    def save(self, file: Path) -> None:
        write_whole(file, self._numbers.astype(_INDEX, copy=False).data)
        counts = json.dumps(dataclasses.asdict(self.counts))
        write_whole(file.with_suffix(".json"), counts.encode())

    @classmethod
    def load(cls, file: Path) -> "Arrangement | None":
        """What `save` wrote, or None if that is missing or incomplete."""
        try:
            return cls(Counts(**json.loads(file.with_suffix(".json").read_bytes())), file)
        except (FileNotFoundError, ValueError, TypeError):
            return None


def pieces_of(lengths: np.ndarray, length: int, split: bool) -> np.ndarray:
    """A piece for the start of each example, and with `split` for each further `length` of it."""
    counts = -(-lengths // length) if split else np.ones_like(lengths)
    examples = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(examples)) - (counts.cumsum() - counts)[examples]) * length
    return np.stack([examples, starts, lengths[examples]], axis=1)


def fill_rows(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Fills each row greedily with the longest remaining piece that fits, until none does.

    Returns the pieces' indices, row after row, and where among them each row begins and the last
    one ends. Rows with the same sizes are made together, so Python's work does not grow with them.
    """
    by_size = np.argsort(sizes, kind="stable")
    kinds, counts = (x.tolist() for x in np.unique(sizes, return_counts=True))
    left = dict(zip(kinds, counts, strict=True))
    ends = dict(zip(kinds, np.cumsum(counts).tolist(), strict=True))
    order, widths, repeats, done = np.empty_like(by_size), [], [], 0
    while kinds:
        row, room, below = collections.Counter[int](), length, len(kinds)
        while below := bisect.bisect_right(kinds, room, hi=below):
            size = kinds[below := below - 1]
            row[size] = min(room // size, left[size])
            room -= size * row[size]
        times, width = min(left[size] // each for size, each in row.items()), row.total()
        rows, column = order[done : done + times * width].reshape(times, width), 0
        for size, each in row.items():
            first = ends[size] - left[size]
            rows[:, column : column + each] = by_size[first : first + times * each].reshape(
                -1, each
            )
            column += each
            left[size] -= times * each
            if not left[size]:
                del kinds[bisect.bisect_left(kinds, size)]
        widths.append(width)
        repeats.append(times)
        done += times * width
    return order, np.append(0, np.repeat(widths, repeats).cumsum())
