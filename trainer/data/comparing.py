"""Checks that every host has the same examples in a split."""

import functools
from collections.abc import Sequence

import numpy as np

from meshfit import trees
from meshfit.cluster import agreement, hosts
from meshfit.cluster.activity import Doing, doing
from meshfit.data.fields import Fields, is_numeric, map_fields
from meshfit.data.sources import Source
from meshfit.data.workers import Workers

_SPREAD, _READINGS = 16, 8


def require_the_same(source: Source, split: str) -> None:
    """Compares the length, a mixture's shares and a spread of examples. Every host calls it."""
    if hosts.count() == 1:
        return
    mixture = source.mixture
    parts = mixture.lengths if mixture else {"": source.length}
    lengths = {f"the length of split {trees.path_of(split, n)!r}": x for n, x in parts.items()}
    agreement.require_equal(
        lengths, "Give every host the whole dataset; each reads only its own rows."
    )
    if mixture:
        shares = {f"the share of {name!r}": round(x, 12) for name, x in mixture.shares.items()}
        agreement.require_equal(shares, "Give meshfit.data.mix the same weights on every host.")
    if not (sized := {name: length for name, length in parts.items() if length}):
        return  # Streams are compared as they are read.
    starts = mixture.starts if mixture else {"": 0}
    count = max(_SPREAD // len(sized), 2)
    spread = (starts[name] + np.linspace(0, n - 1, count) for name, n in sized.items())
    indices = sorted({int(index) for each in spread for index in each})
    first = _read(source, split, indices)
    if not (differing := agreement.differing(first)):
        return
    # A field that comes out differently on one host is augmented at random, and says nothing.
    varying = {
        _field(name)
        for _ in range(_READINGS)
        for name, again in _read(source, split, indices).items()
        if not agreement.are_alike(first.get(name), again)
    }
    varying = {field for each in hosts.exchange(sorted(varying)) for field in each}
    agreement.refuse(
        f"the split {split!r}" if split else "the source",
        {name: host for name, host in differing.items() if _field(name) not in varying},
        "It may be shuffled or cut without a seed, made from an unsorted listing or a set, or be "
        "another copy of the files. Make it the same on every host.",
    )


def _read(source: Source, split: str, indices: Sequence[int]) -> dict[str, agreement.Sketch]:
    """The numbers in some examples, after their transforms. Text, such as a path, may differ."""
    with doing(Doing.DATA):
        examples = Workers(source, split, 0).prepare([(i, i, None) for i in indices])
    sketches = {}

    def add(index: int, name: str, value: object) -> None:
        if is_numeric(array := Fields(split, set()).as_array(value, name, index)):
            field = name and f", field {name!r}"
            sketches[f"example {source.label(index)}{field}"] = agreement.sketch(array)

    for index, example in zip(indices, examples, strict=True):
        map_fields(functools.partial(add, index), example)
    return sketches


def _field(name: str) -> str:
    return name.partition(", field ")[2]
