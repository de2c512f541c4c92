"""Sources made from other sources: some of one's examples, or a mixture of several."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meshfit.configs import values
from meshfit.data.batched import Dataset, Subset
from meshfit.data.fields import UNNAMED
from meshfit.data.mixtures import Drawn, MixedOrder, Mixture
from meshfit.data.sources import Source, open_source
from meshfit.data.streams import Reader, Stream
from meshfit.data.table import Table
from meshfit.data.texts import Texts
from meshfit.errors import UsageError
from meshfit.trees import Example


def take(source: Dataset, which: Any) -> Source:
    """The first `which` examples of `source`, or those at an array of indices or a boolean mask."""
    source = open_source(source, UNNAMED)
    raw, is_count = source.raw, isinstance(which, numbers.Integral) and not isinstance(which, bool)
    if is_count:
        which = values.read_argument("take: which", which, values.whole(1))
    if isinstance(raw, Stream | Mixture) and not is_count:
        raise UsageError("take: a stream or a mixture has no indices. Give a number of examples.")
    if isinstance(raw, Stream):
        return dataclasses.replace(source, raw=_first_of(raw, which))
    if isinstance(raw, Mixture) and raw.has_stream:
        return dataclasses.replace(source, raw=_first_of_mixed(raw, which))
    if isinstance(raw, Mixture):
        indices: Any = MixedOrder(raw, 0, shuffle=False)[np.arange(which)]
    else:
        indices = range(min(which, len(raw))) if is_count else _indices(which, len(raw))
    return dataclasses.replace(
        source, raw=raw.select(indices) if isinstance(raw, Table | Texts) else Subset(raw, indices)
    )


def _first_of(stream: Stream, count: int) -> Stream:
    if stream.accepts("host"):
        raise UsageError(
            "take: each host has a stream of its own, so the first examples would depend on the "
            "hosts. Use one shared stream."
        )

    return Stream(lambda: itertools.islice(stream.open(), count), stream.shuffle)


def _first_of_mixed(mixture: Mixture, count: int) -> Stream:
    def make() -> Iterator[Example]:
        streams = {name: part for name, part in mixture.sources.items() if part.is_stream}
        readers = {name: Reader(x.raw, name, None, repeats=True) for name, x in streams.items()}
        for index in MixedOrder(mixture, 0, shuffle=False)[np.arange(count)].tolist():
            name, _ = mixture.locate(index)
            if reader := readers.get(name):
                reader.any_example()  # Raises if it is empty.
                yield Drawn(streams[name], reader.take(1)[0])
            else:
                yield mixture[index]

    return Stream(make)


def _indices(which: ArrayLike, length: int) -> np.ndarray:
    indices = np.array(which)
    if indices.dtype == bool and indices.shape == (length,):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        raise UsageError(
            f"take: which is {indices.dtype}{list(indices.shape)}. Give a number of examples, or "
            "a list of at least one index."
        )
    if (outside := indices[(indices < -length) | (indices >= length)]).size:
        raise UsageError(f"take: index {outside[0]} is outside the source's {length} examples.")
    return indices.astype(np.int64) % length


def mix(parts: Mapping[str, tuple[Dataset, float]]) -> Source:
    """Interleaves sources endlessly. `parts` maps each name to a (source, share) pair.

    Shares count examples, and are normalised. Each part has its own epochs and order.
    """
    usage = "as in mix({'web': (web, 0.7), 'code': (code, 0.3)})"
    if not (isinstance(parts, Mapping) and parts):
        raise UsageError(f"mix needs a dict of (source, share) pairs, {usage}.")
    sources, shares = {}, {}
    for name, part in parts.items():
        if not (isinstance(name, str) and isinstance(part, tuple | list) and len(part) == 2):
            raise UsageError(f"mix: {name!r} must be a name for a (source, share) pair, {usage}.")
        what = f"mix: the share of {name!r}"
        shares[name] = values.read_argument(what, part[1], values.number(zero=True))
        source = sources[name] = open_source(part[0], name)
        if source.mixture:
            raise UsageError(f"mix: {name!r} is a mixture. Give its parts, all in one mix.")
        if source.is_stream and source.raw.accepts("host"):
            raise UsageError(
                f"mix: {name!r} is a stream for each host, but a host's rows may not hold its "
                "share of a part. Use one shared stream, whose function takes no `host`."
            )
        if source.buckets:
            raise UsageError("Padding comes last: call pad_to_buckets on the result of mix.")
    if not any(shares.values()):
        raise UsageError("mix: every share is 0. Give some part a share.")
    return Source(Mixture(sources, shares))
