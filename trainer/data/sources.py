"""`Source`, the one form that every kind of dataset is wrapped in, and functions that make one."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from meshfit.configs import values
from meshfit.data.batched import Dataset, column_reader, is_instance, unformatted
from meshfit.data.fields import UNNAMED, Fields, is_numeric, refuse_dataclass, where
from meshfit.data.mixtures import Drawn, MixedOrder, Mixture
from meshfit.data.streams import Stream
from meshfit.data.table import Table, is_table
from meshfit.errors import UsageError
from meshfit.trees import Example

Transform = Callable[[Example, np.random.Generator], Example]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The options of `pad_to_buckets`, and the padding itself."""

    lengths: tuple[int, ...]
    fields: tuple[str, ...] | None
    value: float | Mapping[str, float]
    truncate: bool

    def sequences(self, example: Example, index: int, fields: Fields) -> dict[str, np.ndarray]:
        """The fields of one example that are to be padded."""
        place = where(fields.split, None, index)
        if not isinstance(example, Mapping):
            raise UsageError(f"{place}: pad_to_buckets needs dict examples, to add the masks to.")
        named = [*(self.fields or ()), *(self.value if isinstance(self.value, Mapping) else ())]
        if missing := [name for name in named if name not in example]:
            raise UsageError(
                f"{place}: pad_to_buckets found no field {missing[0]!r} among {list(example)}."
            )
        arrays = {n: fields.as_array(example[n], n, index) for n in self.fields or example}
        arrays = {name: x for name, x in arrays.items() if x.ndim and is_numeric(x)}
        for name, array in arrays.items():
            if f"{name}_mask" in example:
                raise UsageError(
                    f"{place}: pad_to_buckets would overwrite the field '{name}_mask'. Rename it."
                )
            if len(array) > self.lengths[-1] and not self.truncate:
                raise UsageError(
                    f"{where(fields.split, name, index)}: length {len(array)} is over the longest "
                    f"bucket, {self.lengths[-1]}. Add a longer one, or pass truncate=True."
                )
        return {name: array[: self.lengths[-1]] for name, array in arrays.items()}

    def pad(
        self, examples: Sequence[Example], sequences: Sequence[dict[str, np.ndarray]], longest: int
    ) -> list[Example]:
        length = next(n for n in self.lengths if n >= longest)
        # An empty list has no dtype of its own, and would turn its batch into floats.
        like = {name: x for arrays in sequences for name, x in arrays.items() if len(x)}
        padded = [dict(example) for example in examples]
        for example, arrays in zip(padded, sequences, strict=True):
            for name, array in arrays.items():
                template = array if len(array) else like.get(name, array)
                shape = (length, *template.shape[1:])
                example[name] = np.full(shape, self._filler(name), template.dtype)
                if len(array):
                    example[name][: len(array)] = array
                example[f"{name}_mask"] = np.arange(length) < len(array)
        return padded

    def _filler(self, name: str) -> float:
        return self.value.get(name, 0) if isinstance(self.value, Mapping) else self.value


@dataclasses.dataclass(frozen=True)
class Source:
    """Raw examples, and what is done to them on the way to a batch."""

    raw: Dataset
    transforms: tuple[Transform, ...] = ()
    buckets: Buckets | None = None

    @property
    def is_stream(self) -> bool:
        return isinstance(self.raw, Stream)

    @property
    def mixture(self) -> Mixture | None:
        return self.raw if isinstance(self.raw, Mixture) else None

    @property
    def has_stream(self) -> bool:
        """Whether it is a stream, or a mixture with one."""
        return self.mixture.has_stream if self.mixture else self.is_stream

    @property
    def length(self) -> int | None:
        """The number of examples of an opened source. None for a stream or a mixture."""
        return None if self.is_stream or self.mixture else len(self.raw)

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask a stream for its length.

    def __len__(self) -> int:
        return len(Table(self.raw, UNNAMED) if is_table(self.raw) else self.raw)

    def __getitem__(self, index: int) -> Example:
        """The example at `index`, transformed with seed 0, and not padded."""
        raw = Table(self.raw, UNNAMED) if is_table(self.raw) else self.raw
        own = int(MixedOrder(self.mixture, 0, False)[np.array(index)]) if self.mixture else index
        return self.transformed(raw[own], 0, abs(index))

    def as_stored(self) -> "Source":
        """This source, whose single rows have the values that `column_reader` gives for many."""
        if self.transforms or not column_reader(self.raw):
            return self
        return dataclasses.replace(self, raw=unformatted(self.raw))

    def label(self, index: int) -> int | str:
        """How an error names the example at `index`: in a mixture, by part and index there."""
        if self.mixture is None:
            return index
        name, own = self.mixture.locate(index)
        is_streamed = self.mixture.lengths[name] is None
        return f"unknown of the stream {name!r}" if is_streamed else f"{own} of {name!r}"

    def transformed(self, example: Example, seed: int, position: int) -> Example:
        """Applies the transforms to a raw example; in a mixture, its part's come first."""
        transforms = self.transforms
        while isinstance(example, Drawn):
            transforms, example = (*example.source.transforms, *transforms), example.example
        if transforms:
            rng = np.random.default_rng((seed, position))
            # A transform that works in place must not change the source.
            example = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, example)
            for function in transforms:
                example = function(example, rng)
        return example


def _wrap(source: Dataset) -> Source:
    return source if isinstance(source, Source) else Source(source)


def open_source(source: Dataset, split: str) -> Source:
    """Checks a source from the user, and makes its raw examples readable."""
    source = _wrap(source)
    raw = source.raw
    if source.mixture:
        return source
    if not (isinstance(raw, Stream | Iterable) or hasattr(raw, "__getitem__")):
        refuse_dataclass(raw, where(split))
    if any(is_instance(raw, "datasets", name) for name in ("DatasetDict", "IterableDatasetDict")):
        raise UsageError(
            f"{where(split)} has the splits {list(raw)}. Give it one, as in dataset['train']."
        )
    if is_table(raw):
        raw = Table(raw, split)
    elif is_instance(raw, "torch.utils.data", "IterableDataset") and not isinstance(raw, Iterator):
        raw = Stream.of(raw)  # It inherits a `__getitem__` that only raises.
    elif isinstance(raw, str | bytes | os.PathLike):
        raise UsageError(
            f"{where(split)} is a {type(raw).__name__}, not a dataset. Read files with the "
            "datasets library, as in datasets.Dataset.from_json(path), or give a list of examples."
        )
    elif isinstance(raw, Iterator) or _is_batched(raw):
        raise UsageError(
            f"{where(split)} is a {type(raw).__name__}, which cannot be read again from a given "
            "example. Give the dataset itself, or meshfit.data.from_stream(function)."
        )
    elif not (hasattr(raw, "__len__") and hasattr(raw, "__getitem__")):
        if isinstance(raw, Iterable):
            raw = Stream.of(raw)
        elif not isinstance(raw, Stream):
            raise UsageError(
                f"{where(split)} is a {type(raw).__name__}. A source is a dict or tuple of arrays, "
                "anything with __len__ and __getitem__, or comes from meshfit.data."
            )
    if not isinstance(raw, Stream) and len(raw) == 0:
        raise UsageError(
            f"{where(split)} is empty: it has no index 0. Give it examples or drop it."
        )
    return dataclasses.replace(source, raw=raw)


def open_indexable(source: Dataset, caller: str) -> Source:
    """Like `open_source`, for a `caller` that needs every example by its index."""
    opened = open_source(source, UNNAMED)
    if opened.is_stream:
        raise UsageError(
            f"{caller} needs a source with a length, such as a list or a datasets table that is "
            "not streamed."
        )
    if opened.mixture:
        raise UsageError(f"A mixture is endless: give {caller} each part, and mix the results.")
    if opened.buckets:
        raise UsageError(f"Padding comes last: do not give {caller} the result of pad_to_buckets.")
    return opened


def _is_batched(raw: Dataset) -> bool:
    """Whether `raw` is a PyTorch DataLoader, whose batches would otherwise pass for examples."""
    return hasattr(raw, "batch_sampler") and hasattr(raw, "dataset")


def transform(source: Dataset, function: Transform) -> Source:
    """Applies `function(example, rng)` to each example of `source` as it is read.

    `rng` is a NumPy generator made from the seed and the example's position in the run. It is
    new each epoch, and the same on any hosts and after a resume.
    """
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise UsageError("A transform takes two arguments: write function(example, rng).") from None
    source = _wrap(source)
    if source.buckets:
        raise UsageError("Padding comes last: call pad_to_buckets on the result of transform.")
    return dataclasses.replace(source, transforms=(*source.transforms, function))


def pad_to_buckets(
    source: Dataset,
    lengths: Sequence[int],
    *,
    fields: Sequence[str] | None = None,
    value: float | Mapping[str, float] = 0,
    truncate: bool = False,
) -> Source:
    """Pads each batch of `source` to the shortest of `lengths` that holds its longest example.

    `fields` (by default, all arrays) are padded with `value` along their first axis. Each gains
    a `<field>_mask`, false on the padding. `value` may be a dict by field, with 0 for the rest.
    An example over the longest length is an error, or with `truncate` is cut.
    """
    read = values.several(values.whole(1))
    sizes = tuple(sorted(values.read_argument("pad_to_buckets: lengths", lengths, read)))
    if not sizes:
        raise UsageError(f"pad_to_buckets: lengths={lengths!r} must be like (64, 128, 256).")
    names = (fields,) if isinstance(fields, str) else tuple(fields or ()) or None
    return dataclasses.replace(_wrap(source), buckets=Buckets(sizes, names, value, truncate))


def from_stream(
    make: Callable[..., Iterable[Example]] | Iterable[Example], shuffle: int = 0
) -> Source:
    """Examples of unknown number, in the order that `make()` yields them.

    Args:
        make: Starts the stream, or is an iterable that can be started again. It is given those of
            these arguments that it names. `epoch` counts from 0. With `host` and `hosts`, each host
            reads a stream of its own; otherwise all read the same one and keep their own rows.
            With `start`, it is trusted to begin at that example of the epoch.
        shuffle: In training, examples are shuffled in a buffer of this size, by the run's seed.
    """
    shuffle = values.read_argument("from_stream: shuffle", shuffle, values.whole(0))
    if callable(make):
        return Source(Stream(make, shuffle))
    if (
        isinstance(make, Iterator | str | bytes | Mapping)
        or _is_batched(make)
        or not isinstance(make, Iterable)
    ):
        raise UsageError(
            "from_stream needs a function that starts the stream, so that a resume can start it "
            "again: write from_stream(generate), not from_stream(generate())."
        )
    return Source(Stream.of(make, shuffle))
