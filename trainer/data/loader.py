"""Reads batches by position, each host reading only the rows of its own devices.

position  the number of examples consumed before this one, across epochs
index     where the example is in its source
block     the batches of one or more steps, as device arrays with axes (shard, step, row, ...)
"""

import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from meshfit.cluster import hosts
from meshfit.cluster.activity import Doing, doing
from meshfit.data.fields import Fields, not_finite, where
from meshfit.data.mixtures import MixedOrder, Mixture
from meshfit.data.order import Order
from meshfit.data.shards import Shards
from meshfit.data.sources import Source
from meshfit.data.streams import Cursor
from meshfit.data.table import Table
from meshfit.data.workers import Workers
from meshfit.errors import UsageError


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
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        """`origin` is where a mixture's parts stood when its shares were set."""
        if source.mixture and not training:
            raise UsageError(
                f"{where(fields.split)} is a mixture, which has no end. Evaluate each of its "
                "parts, or meshfit.data.take(mixture, n)."
            )
        self.source, self.fields, self.shards = source, fields, shards
        self.cancelled = threading.Event()
        self._position = position
        self._rows = shards.local_rows()
        self._own_rows = self._rows[self._rows < shards.batch_size]
        self._hosts = hosts.Channel(self.cancelled)
        self._is_table = (
            isinstance(source.raw, Table)
            and source.raw.is_regular
            and not (source.transforms or source.buckets)
        )
        count = 0 if self._is_table else config.loader.workers
        self._workers = Workers(source, fields.split, config.seed, count, config.loader.processes)
        if source.is_stream:
            self._cursor = Cursor(source.raw, fields.split, shards, position)
        elif source.mixture:
            self._order: Any = MixedOrder(source.mixture, config.seed, config.shuffle, origin)
        elif origin:  # It goes on from its place in an earlier mixture.
            alone = Mixture(dict.fromkeys(origin["shares"], source), origin["shares"])
            self._order = MixedOrder(alone, config.seed, config.shuffle, origin)
        else:
            self._order = Order(len(source.raw), config.seed, training and config.shuffle)
        self._read_ahead: dict[int, Any] = {}
        if self._is_table:  # Its first rows may be sorted, and so far more alike than the rest.
            fields.sample_table(source.raw)

    def example(self) -> Any:
        """The shapes of one example, at the longest bucket. What it reads is not read again."""
        with doing(Doing.DATA):
            return self._example()

    def _example(self) -> Any:
        if mixture := self.source.mixture:  # Better to find now that its parts do not go together.
            starts = np.array(list(mixture.starts.values()))
            firsts = self._workers.prepare([(0, i, None) for i in starts.tolist()])
            self._stack(firsts, starts, longest_bucket=True)
        position = self._position + int(self._own_rows[0] if len(self._own_rows) else 0)
        positions = np.array([position])
        if self._is_table:
            batch = self._take(positions)
        else:
            if self.source.is_stream:
                examples = self._workers.prepare([(position, position, self._cursor.any_example())])
            else:
                examples = self._examples(positions)
                self._read_ahead = {position: examples[0]}
            batch = self._collate(examples, positions, longest_bucket=True)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)

    def training_blocks(
        self, steps: int, per_block: int, first_step: int = 0
    ) -> Iterator[tuple[Any, int]]:
        """Blocks for up to `steps` steps, each with the number of steps that it has data for.

        They end at the run's multiples of `per_block`, which is where hooks tend to fall.
        """
        size = self.shards.batch_size
        rows = self.shards.padded_rows(size)
        for start in range(-(first_step % per_block), steps, per_block) if steps > 0 else ():
            done = max(start, 0)
            count = min(start + per_block, steps) - done
            starts = self._position + size * (done + np.minimum(np.arange(per_block), count - 1))
            with jax.profiler.TraceAnnotation("load data"):
                if self.source.is_stream:
                    batch, found = self._read_stream(int(starts[0]), need_all=True)
                    if len(found) < size:
                        return
                else:
                    batch = self._read(rows + starts[:, None])
                block = self.shards.place(batch)
            yield block, count

    def evaluation_blocks(self) -> Iterator[tuple[Any, Sequence[int]]]:
        """Every example once, in order: blocks, each with the numbers of its rows that are real."""
        size = self.shards.batch_size
        for start in itertools.count(0, size):
            if self.source.is_stream:
                batch, rows = self._read_stream(start, need_all=False)
            elif rows := range(min(size, len(self.source.raw) - start)):
                batch = self._read(start + self.shards.padded_rows(len(rows)))
            if not rows:
                return
            yield self.shards.place(batch), rows

    def close(self) -> None:
        self._workers.close()

    def name_next_batch(self) -> tuple[list[Any], list[str]]:
        """The names of a batch's examples, and of those with a value that is not finite."""
        positions = self._position + np.arange(self.shards.batch_size)
        if self.source.is_stream:
            return positions.tolist(), []
        names = self._labels(self._order[positions]).tolist()
        return names, [
            f"{name} (field {fields[0]!r})" if fields[0] else str(name)
            for name, example in zip(names, self._examples(positions), strict=True)
            if (fields := not_finite(example))
        ]

    def _read(self, positions: np.ndarray) -> Any:
        if self._is_table:
            return self._take(positions)
        unique, inverse = np.unique(positions, return_inverse=True)
        batch = self._collate(self._examples(unique), unique)
        return jax.tree.map(lambda x: x[inverse.reshape(positions.shape)], batch)

    def _take(self, positions: np.ndarray) -> Any:
        indices = self._order[positions]
        return self.fields.finish(self.source.raw.take(indices), indices)

    def _examples(self, positions: np.ndarray) -> list[Any]:
        known, self._read_ahead = self._read_ahead, {}
        pairs = zip(positions.tolist(), self._order[positions].tolist(), strict=True)
        fresh = iter(self._workers.prepare([(p, i, None) for p, i in pairs if p not in known]))
        return [known[p] if p in known else next(fresh) for p in positions.tolist()]

    def _read_stream(self, start: int, need_all: bool) -> tuple[Any, Sequence[int]]:
        """This host's rows, and the numbers of those that any host found an example for."""
        raw = self._cursor.take(self._own_rows)
        mask = (np.arange(self._rows.size) < len(raw)).reshape(self._rows.shape)
        # Counted by shard, since tensor parallelism lets two hosts hold the same one.
        counts = dict(zip(map(str, self.shards.local()), mask.sum((1, 2)).tolist(), strict=True))
        shards = {int(k): n for part in self._hosts.exchange(counts) for k, n in part.items()}
        each = self.shards.rows
        found = tuple(shard * each + i for shard in sorted(shards) for i in range(shards[shard]))
        if len(found) < (self.shards.batch_size if need_all else 1):
            return None, found
        positions = start + self._own_rows[: len(raw)] if raw else np.array([start])
        jobs = zip(positions.tolist(), raw or [self._cursor.any_example()], strict=True)
        batch = self._collate(self._workers.prepare([(p, p, x) for p, x in jobs]), positions)
        picks = np.arange(mask.size).reshape(mask.shape) * mask
        return jax.tree.map(lambda x: x[picks], batch), found

    def _collate(self, examples: list[Any], positions: Any, longest_bucket: bool = False) -> Any:
        indices = positions if self.source.is_stream else self._order[positions]
        return self._stack(examples, indices, longest_bucket)

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        """What errors call the examples."""
        if not self.source.mixture:
            return indices
        return np.array([self.source.label(index) for index in indices.tolist()], object)

    def _stack(self, examples: list[Any], indices: np.ndarray, longest_bucket: bool) -> Any:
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
