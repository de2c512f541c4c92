"""Which part of a mixture, and which of its examples, comes at each position.

The parts are halved again and again. At each halving, the first n positions give the left half its
share of n, rounded, so a count is known for any position and is never far from the share. Stored
runs rely on this order: never change it.
"""

import bisect
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshfit.data.batched import read_many
from meshfit.data.order import Order
from meshfit.trees import Example, Json

_BITS = 31


@dataclasses.dataclass(frozen=True)
class Drawn:
    """An example of a part, before that part's own transforms."""

    source: Any
    example: Example


class Mixture:
    """Several sources with their shares. Its indices run through them in order of name.

    A stream has no length, and one index, which stands for its next example.
    """

    def __init__(self, sources: Mapping[str, Any], shares: Mapping[str, float]) -> None:
        self.sources = dict(sorted(sources.items()))
        total = sum(sorted(shares.values()))
        self.shares = {name: shares[name] / total for name in self.sources}
        self.lengths = {name: source.length for name, source in self.sources.items()}
        self.has_stream = None in self.lengths.values()
        self._names = list(self.sources)
        self._starts = [0, *itertools.accumulate(n or 1 for n in self.lengths.values())]
        self.starts = dict(zip(self._names, self._starts, strict=False))

    def locate(self, index: int) -> tuple[str, int]:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._names[part], index - self._starts[part]

    def __getitem__(self, index: int) -> Drawn:
        name, own = self.locate(index)
        return Drawn(self.sources[name], self.sources[name].raw[own])

    def __getitems__(self, indices: Sequence[int]) -> list[Drawn]:
        places = [self.locate(index) for index in indices]
        wanted: dict[str, list[int]] = {}
        for name, own in places:
            wanted.setdefault(name, []).append(own)
        read = {name: iter(read_many(self.sources[name].raw, x)) for name, x in wanted.items()}
        return [Drawn(self.sources[name], next(read[name])) for name, _ in places]


def origin_of(mixture: Mixture, last: Mapping[str, Any] | None, position: int) -> Json:
    """A mixture's *origin*: the position from which its shares hold, and each part's count there.

    `last` is the run's origin so far. It stays unless the shares change, so a resume is exact.
    """
    if last and last["shares"] == mixture.shares:
        return dict(last)
    counts = counts_at(last, position) if last else {}
    return {**(last or {}), "position": position, "counts": counts, "shares": mixture.shares}


def origin_of_split(part: str, last: Mapping[str, Any] | None, position: int) -> Json:
    """The origin of a split that was no mixture, as if it had been one of `part` alone.

    A part's order is seeded by its name. Under "seeded_as" is the name that it began with.
    """
    if last is None:
        return {"position": 0, "counts": {}, "shares": {part: 1.0}, "seeded_as": {part: ""}}
    (name,), counts, seeded = last["shares"], counts_at(last, position), last.get("seeded_as", {})
    return {
        "position": position,
        "counts": counts | {part: counts[name]},
        "shares": {part: 1.0},
        "seeded_as": seeded | {part: seeded.get(name, name)},
    }


def counts_at(origin: Mapping[str, Any], position: int) -> dict[str, int]:
    """How many examples each part gave before `position`. A removed part keeps its count."""
    counts, shares = dict(origin["counts"]), origin["shares"]

    def divide(names: list[str], count: int) -> None:
        if len(names) == 1:
            counts[names[0]] = counts.get(names[0], 0) + count
            return
        left, right, ratio = _halve(names, shares)
        divide(left, on_left := _share_of(count, ratio))
        divide(right, count - on_left)

    divide(sorted(shares), position - origin["position"])
    return counts


def _halve(names: list[str], shares: Mapping[str, float]) -> tuple[list[str], list[str], int]:
    """Splits the parts in two. Also returns the left half's share, in fixed point."""
    left, right = names[: len(names) // 2], names[len(names) // 2 :]
    a, b = (sum(shares[name] for name in half) for half in (left, right))
    return left, right, round(2**_BITS * a / (a + b)) if a else 0


def _share_of(count: Any, ratio: int) -> Any:
    """Rounds `count * ratio / 2**_BITS` without overflowing 64 bits. `count` may be an array."""
    high, low = count >> _BITS, count & (2**_BITS - 1)
    return high * ratio + ((low * ratio + 2 ** (_BITS - 1)) >> _BITS)


class MixedOrder:
    """Maps positions to a mixture's indices."""

    def __init__(
        self, mixture: Mixture, seed: int, shuffle: bool, origin: Mapping[str, Any] | None = None
    ) -> None:
        self._mixture, self.origin = mixture, origin or origin_of(mixture, None, 0)
        seeded = self.origin.get("seeded_as", {})
        self._orders = {}
        for name, length in mixture.lengths.items():
            own = seed + (zlib.crc32(seeded.get(name, name).encode()) << 32)
            self._orders[name] = Order(
                length or 1, own, shuffle and bool(length), mixture.shares[name]
            )
        self._names = list(self._orders)
        self._halves: dict[tuple[str, int], tuple[list[str], list[str], int]] = {}

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        since = positions.ravel().astype(np.int64) - self.origin["position"]
        indices = np.empty_like(since)
        for name, slots, counts in self._deal(self._names, np.arange(since.size), since):
            own = self._orders[name][counts + self.origin["counts"].get(name, 0)]
            indices[slots] = self._mixture.starts[name] + own
        return indices.reshape(positions.shape)

    def _deal(self, names: list[str], slots: np.ndarray, counts: np.ndarray) -> Iterator[Any]:
        if slots.size and len(names) == 1:
            yield names[0], slots, counts
        elif slots.size:
            if (key := (names[0], len(names))) not in self._halves:
                self._halves[key] = _halve(names, self._mixture.shares)
            left, right, ratio = self._halves[key]
            before = _share_of(counts, ratio)
            goes_left = _share_of(counts + 1, ratio) > before
            yield from self._deal(left, slots[goes_left], before[goes_left])
            yield from self._deal(right, slots[~goes_left], (counts - before)[~goes_left])
