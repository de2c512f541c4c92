"""Reads batches by position, each host reading only the rows of its own devices.

position  the number of examples consumed before this one, across epochs
index     where the example is in its source
block     the batches of one or more steps, as device arrays with axes (shard, step, row, ...)
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from meshfit.cluster import hosts
from meshfit.cluster.activity import Doing, doing
from meshfit.data.batched import column_reader
from meshfit.data.cursor import Cursor
from meshfit.data.fields import Fields, not_finite, where
from meshfit.data.keeping import Kept, gathered
from meshfit.data.mixtures import MixedOrder, Mixture
from meshfit.data.order import Order
from meshfit.data.shards import Shards
from meshfit.data.sources import Source
from meshfit.data.table import Table
from meshfit.data.workers import Job, Workers, in_order
from meshfit.errors import UsageError
from meshfit.trees import Batch, Example, Json

# More than the batches that can be read ahead, in flight or taken back.
_PLACES_KEPT = 32
# How many examples are searched for the shape of a field that the first one lacks.
_SEARCHED = 64
# A batch on the host, and the kept fields of the example at each position.
_Read = tuple[Batch, dict[int, list[object]]]


class Loader:
    """Reads one source as blocks on the devices. Hosts must make their loaders in one order."""

    def __init__(
        self,
        source: Source,
        fields: Fields,
        shards: Shards,
        config: ConfigDict,
        *,
        position: int = 0,
        training: bool,
        stored: Mapping[str, Any] | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        """`stored` is the run's `Splits.state`. `keep` names fields for `evaluation_blocks`."""
        if source.mixture and not training:
            raise UsageError(
                f"{where(fields.split)} is a mixture, which has no end. Evaluate each of its "
                "parts, or meshfit.data.take(mixture, n)."
            )
        self.source, self.fields, self.shards = source, fields.for_a_pass(), shards
        self.cancelled = threading.Event()
        self._position, self._keep, stored = position, keep, stored or {}
        self._is_shuffled_stream = training and source.is_stream and source.raw.shuffle > 1
        self._hosts = hosts.Channel(self.cancelled)
        self._places: dict[int, Json] = {}
        self._cursor: Cursor | None = None
        if source.has_stream:
            place = position, stored if training else None
            with doing(Doing.DATA):
                self._cursor = Cursor(source, fields.split, shards, config, self._hosts, *place)
        else:
            self._order = _order_of(source, config, training, stored.get("mix"))
        self._take = None if keep else self._whole_batch_reader()
        count, processes = 0 if self._take else config.loader.workers, config.loader.processes
        source = source.as_stored() if keep else source
        self._workers = Workers(source, fields.split, config.seed, count, processes, keep)
        self._read_ahead: dict[int, Example] = {}

    def _whole_batch_reader(self) -> Callable[[np.ndarray], Batch] | None:
        """A function from indices to a batch, if the source needs no work on single examples."""
        raw, fields = self.source.raw, self.fields
        if self.source.transforms or self.source.buckets:
            return None
        if isinstance(raw, Table) and raw.is_regular:
            fields.inspect_table(raw)
            return lambda indices: fields.finish(raw.take(indices), indices)
        if not (read := column_reader(raw)):
            return None

        def take(indices: np.ndarray) -> Batch:
            flat = indices.ravel()
            columns = {
                name: fields.column(name, x, flat) if isinstance(x, list) else x
                for name, x in read(flat.tolist()).items()
            }
            return _shaped(fields.finish(columns, flat), indices.shape)

        return take

    def example(self) -> Example:
        """The shapes of one example, at the longest bucket. What it reads is not read again."""
        with doing(Doing.DATA):
            batch = self._sample()
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)

    def _sample(self) -> Batch:
        # It is better to find now that a mixture's parts do not go together.
        if self._cursor:
            return self._make(self._cursor.samples(), longest_bucket=True)
        if mixture := self.source.mixture:
            self._make([(0, i, None) for i in mixture.starts.values()], longest_bucket=True)
        row = int(self.shards.local_rows().flat[0])
        positions = self._position + (row if row < self.shards.batch_size else 0) + np.arange(1)
        if self._take and isinstance(self.source.raw, Table):
            return self._take(self._order[positions])
        if self._take:
            return self._take(self._order[self._position + np.arange(_SEARCHED)])
        examples = self._workers.prepare(self._jobs(positions))
        if isinstance(examples[0], Mapping) and any(x is None for x in examples[0].values()):
            positions = positions[0] + np.arange(_SEARCHED)
            examples += self._workers.prepare(self._jobs(positions[1:]))
        self._read_ahead = dict(zip(positions.tolist(), examples, strict=True))
        return self._stack(examples, self._order[positions], longest_bucket=True)

    def training_blocks(
        self, steps: int, per_block: int, first_step: int = 0
    ) -> Iterator[tuple[Batch, int]]:
        """Blocks for up to `steps` steps, each with the number of steps that it has data for.

        They end at the run's multiples of `per_block`, which is where hooks tend to fall.
        """
        if self._cursor:
            yield from self._streamed_blocks(self._cursor, steps)
            return
        size = self.shards.batch_size
        rows = self.shards.padded_rows(size)

        def spans() -> Iterator[tuple[int, int]]:
            for start in range(-(first_step % per_block), steps, per_block) if steps > 0 else ():
                yield max(start, 0), min(start + per_block, steps) - max(start, 0)

        def positions(done: int, count: int) -> np.ndarray:
            starts = self._position + size * (done + np.minimum(np.arange(per_block), count - 1))
            return rows + starts[:, None]

        batches = self._read(itertools.starmap(positions, spans()))
        for _, count in spans():
            with jax.profiler.TraceAnnotation("load data"):
                block = self.shards.place(next(batches)[0])
            yield block, count

    def _streamed_blocks(self, cursor: Cursor, steps: int) -> Iterator[tuple[Batch, int]]:
        size = self.shards.batch_size
        for done in range(1, steps + 1):
            with jax.profiler.TraceAnnotation("load data"):
                jobs, found = cursor.take()
                if len(found) < size:
                    return
                self._places[done] = cursor.places()
                self._places.pop(done - _PLACES_KEPT, None)
                block = self.shards.place(self._read_streamed(cursor, jobs)[0])
            yield block, 1

    def places_after(self, steps: int) -> Json:
        """Where the streams stood once this loader had given so many batches. Empty for 0."""
        return self._places.get(steps, {})

    def evaluation_blocks(self) -> Iterator[tuple[Batch, Sequence[int], Kept]]:
        """Every example once, in order: blocks, with their real rows and kept fields."""
        for (batch, own), rows in self._streamed_pass() if self._cursor else self._indexed_pass():
            kept = gathered(self._keep, own, self._hosts) if self._keep else {}
            yield self.shards.place(batch), rows, kept

    def _indexed_pass(self) -> Iterator[tuple[_Read, Sequence[int]]]:
        size, length = self.shards.batch_size, len(self.source.raw)
        starts = range(0, length, size)
        batches = self._read(i + self.shards.padded_rows(min(size, length - i)) for i in starts)
        return zip(batches, (range(min(size, length - i)) for i in starts), strict=True)

    def _streamed_pass(self) -> Iterator[tuple[_Read, Sequence[int]]]:
        assert self._cursor
        while True:
            jobs, rows = self._cursor.take()
            if not rows:
                return
            yield self._read_streamed(self._cursor, jobs), rows

    def close(self) -> None:
        self._workers.close()

    def suspects(self) -> list[str]:
        """The examples of the next batch that have a value which is not finite."""
        positions = self._position + np.arange(self.shards.batch_size)
        names = self._labels(self._order[positions]).tolist()
        return [
            f"{name} (field {fields[0]!r})" if fields[0] else str(name)
            for name, example in zip(
                names, self._workers.prepare(self._jobs(positions)), strict=True
            )
            if (fields := not_finite(example))
        ]

    def _read(self, blocks: Iterable[np.ndarray]) -> Iterator[_Read]:
        """A batch for each array of positions. Workers start on the next while one is stacked."""
        if take := self._take:
            return ((take(self._order[positions]), {}) for positions in blocks)
        return in_order(map(self._start, blocks), ahead=min(self._workers.count, 1))

    def _start(self, positions: np.ndarray) -> Callable[[], _Read]:
        known, self._read_ahead = self._read_ahead, {}
        indices = self._order[positions.ravel()]
        jobs = [job for job in self._jobs(np.unique(positions)) if job[0] not in known]
        result = self._workers.start(jobs)

        def finish() -> _Read:
            examples, kept = self._apart(jobs, result())
            examples |= known
            batch = self._stack([examples[p] for p in positions.ravel().tolist()], indices)
            return _shaped(batch, positions.shape), kept

        return finish

    def _jobs(self, positions: np.ndarray) -> list[Job]:
        return list(
            zip(positions.tolist(), self._order[positions].tolist(), itertools.repeat(None))
        )

    def _read_streamed(self, cursor: Cursor, own: list[Job]) -> _Read:
        jobs, shape = own or cursor.samples()[:1], self.shards.local_rows().shape
        examples, kept = self._apart(jobs, self._workers.prepare(jobs))
        padded = jobs + jobs[:1] * (int(np.prod(shape)) - len(jobs))
        batch = self._stack([examples[job[0]] for job in padded], np.array([j[1] for j in padded]))
        return _shaped(batch, shape), kept if own else {}

    def _apart(
        self, jobs: Sequence[Job], results: list[Any]
    ) -> tuple[dict[int, Example], dict[int, list[object]]]:
        """The examples and the kept fields in the workers' `results`, each by position."""
        found = dict(zip((job[0] for job in jobs), results, strict=True))
        if not self._keep:
            return found, {}
        return {p: x[0] for p, x in found.items()}, {p: x[1] for p, x in found.items()}

    def _make(self, jobs: list[Job], longest_bucket: bool) -> Batch:
        indices = np.array([index for _, index, _ in jobs])
        return self._stack(self._workers.prepare(jobs), indices, longest_bucket)

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        """What errors call the examples."""
        if self._is_shuffled_stream:
            return np.array([f"{index} after shuffling" for index in indices.tolist()], object)
        if not self.source.mixture:
            return indices
        return np.array([self.source.label(index) for index in indices.tolist()], object)

    def _stack(
        self, examples: list[Example], indices: np.ndarray, longest_bucket: bool = False
    ) -> Batch:
        indices = self._labels(indices)
        if buckets := self.source.buckets:
            pairs = zip(examples, indices, strict=True)
            sequences = [buckets.sequences(example, i, self.fields) for example, i in pairs]
            if not sequences[0]:
                raise UsageError(
                    f"{where(self.fields.split)} has no array for pad_to_buckets to pad."
                )
            longest = max(len(x) for arrays in sequences for x in arrays.values())
            longest = buckets.lengths[-1] if longest_bucket else max(self._hosts.exchange(longest))
            examples = buckets.pad(examples, sequences, longest)
        batch = self.fields.stack(examples, indices)
        return self.fields.finish(batch, indices, varying=buckets is not None)


def example_names(
    source: Source, config: ConfigDict, stored: Json, positions: np.ndarray
) -> list[int | str]:
    """What messages call the examples at some positions of training: their indices, or in a stream
    the positions themselves. `stored` is the run's `Splits.state`. No example is read."""
    if source.has_stream:
        return positions.tolist()
    indices = _order_of(source, config, True, stored.get("mix"))[positions].tolist()
    return list(map(source.label, indices)) if source.mixture else indices


def _order_of(
    source: Source, config: ConfigDict, training: bool, origin: Json | None
) -> Order | MixedOrder:
    if source.mixture:
        return MixedOrder(source.mixture, config.seed, config.shuffle, origin)
    if origin:  # It goes on from its place in an earlier mixture.
        alone = Mixture(dict.fromkeys(origin["shares"], source), origin["shares"])
        return MixedOrder(alone, config.seed, config.shuffle, origin)
    return Order(len(source.raw), config.seed, training and config.shuffle)


def _shaped(batch: Batch, shape: tuple[int, ...]) -> Batch:
    """`batch` with its axis of examples unfolded into `shape`."""
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), batch)
