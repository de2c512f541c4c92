"""Deals the examples of a stream, or of a mixture with streams, to this host's rows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.cluster import hosts
from meshfit.data.fields import where
from meshfit.data.mixtures import Drawn, MixedOrder, counts_at
from meshfit.data.shards import Shards
from meshfit.data.sources import Source
from meshfit.data.streams import Reader
from meshfit.data.workers import Job
from meshfit.errors import UsageError
from meshfit.trees import Json


def name_when_alone(origin: Mapping[str, Any] | None) -> str:
    """What a stream's place is stored under outside a mixture: its name in the last one, if any."""
    return next(iter(origin["shares"])) if origin else ""


def with_every_hosts_marks(places: Json) -> Json:
    """`Cursor.places`, completed with the marks of the other hosts. Every host calls it."""
    own = str(jax.process_index())
    marks = {name: place["marks"].get(own) for name, place in places.items() if place["hosts"]}
    each = hosts.exchange(marks) if marks else []
    return places | {
        name: places[name] | {"marks": {str(host): x[name] for host, x in enumerate(each)}}
        for name in marks
        if places[name]["hosts"] == len(each)
    }


class Cursor:
    """This host's place in a source's streams. Hosts must take their batches in step."""

    def __init__(
        self,
        source: Source,
        split: str,
        shards: Shards,
        config: ConfigDict,
        channel: hosts.Channel,
        position: int,
        stored: Mapping[str, Any] | None,
    ) -> None:
        """`stored` is the run's `Splits.state`, or None for one pass in the stream's own order."""
        self._split, self._shards, self._channel = split, shards, channel
        self._position, self._origin = position, (stored or {}).get("mix")
        self._epochs = None if stored is None else config.epochs
        self._mixture = source.mixture
        rows = shards.local_rows()
        self._rows = rows[rows < shards.batch_size]
        self._is_per_host = source.is_stream and source.raw.accepts("host")
        if self._is_per_host and len(shards.local()) * jax.process_count() > shards.count:
            raise UsageError(
                f"{where(split)} is a stream for each host, but hosts here share rows of the "
                "batch. Lower strategy.tensor to a host's devices, or use one shared stream."
            )
        self._key = str(jax.process_index()) if self._is_per_host else "0"
        seed = None if stored is None else config.seed
        if mixture := self._mixture:
            self._order = MixedOrder(mixture, config.seed, config.shuffle, self._origin)
            self._origin = self._order.origin
            self._readers = {
                name: Reader(part.raw, trees.path_of(split, name), seed, repeats=True)
                for name, part in mixture.sources.items()
                if part.is_stream
            }
        else:
            repeats = stored is not None and bool(config.epochs or source.raw.accepts("epoch"))
            self._readers = {
                name_when_alone(self._origin): Reader(source.raw, split, seed, repeats)
            }
        for name, count in self._counts().items():
            if count:
                self._resume(name, count, stored or {})

    def _counts(self) -> dict[str, int]:
        """How many examples each stream has given, on all hosts together."""
        counts = counts_at(self._origin, self._position) if self._origin else {"": self._position}
        return {name: counts[name] for name in self._readers}

    def _resume(self, name: str, count: int, stored: Mapping[str, Any]) -> None:
        place = stored.get("streams", {}).get(name)
        now = jax.process_count() if self._is_per_host else 1
        if place:
            before = place["hosts"] or 1
        else:
            before = stored.get("hosts", now) if self._is_per_host else 1
        if before != now:
            was, new = (f"in {n} parts, one a host" if n > 1 else "whole" for n in (before, now))
            raise UsageError(
                f"{where(self._split)}: the stream was read {was}, and would now be read {new}, "
                "so a resume would repeat or miss examples. Resume with the same stream and "
                "number of hosts, or use a new workdir with init_from. A stream whose function "
                "takes no `host` resumes on any number."
            )
        if place and place["count"] == count and (mark := place["marks"].get(self._key)):
            self._readers[name].go_to(mark)
        else:
            own = count * len(self._rows) // self._shards.batch_size
            self._readers[name].skip(own if self._is_per_host else count)

    def places(self) -> Json:
        """Where each stream stands. For a stream on each host, it has this host's mark alone."""
        count = jax.process_count() if self._is_per_host else None
        return {
            name: {"count": given, "hosts": count, "marks": {self._key: self._readers[name].mark()}}
            for name, given in self._counts().items()
        }

    def samples(self) -> list[Job]:
        """An example of each stream or part, to take shapes or padding from. None is consumed."""
        at = self._position
        if not (mixture := self._mixture):
            return [(at, at, reader.any_example()) for reader in self._readers.values()]
        drawn = {n: Drawn(mixture.sources[n], x.any_example()) for n, x in self._readers.items()}
        return [(at, start, drawn.get(name)) for name, start in mixture.starts.items()]

    def take(self) -> tuple[list[Job], tuple[int, ...]]:
        """This host's part of the next batch, and the rows that any host has an example for."""
        shards, is_over = self._shards, False
        if self._mixture:
            jobs = self._take_mixed()
        else:
            (reader,) = self._readers.values()
            count = len(self._rows) if self._is_per_host else shards.batch_size
            if self._epochs:
                is_over = not (count and reader.fill(count)) or reader.epoch >= self._epochs
            raw = reader.take(count)
            raw = raw if self._is_per_host else [raw[row] for row in self._rows if row < len(raw)]
            positions = (self._position + self._rows).tolist()
            jobs = [(p, p, example) for p, example in zip(positions, raw, strict=False)]
        self._position += shards.batch_size
        # Counted by shard, since tensor parallelism lets two hosts hold the same one.
        sizes = np.clip(len(jobs) - shards.rows * np.arange(len(shards.local())), 0, shards.rows)
        own = list(zip(shards.local(), sizes.tolist(), strict=True))
        sums = [] if self._is_per_host else [list(x.checksums) for x in self._readers.values()]
        answers = self._channel.exchange((own, is_over, sums))
        if differing := [host for host, answer in enumerate(answers) if answer[2] != answers[0][2]]:
            raise UsageError(
                f"{where(self._split)}: hosts 0 and {differing[0]} read different examples from a "
                "stream that they share, so some would be repeated or missed. Seed its randomness "
                "and sort its files. For a stream on each host, give meshfit.data.from_stream a "
                "function of `host` and `hosts`."
            )
        if all(answer[1] for answer in answers):
            return [], ()
        counts = sorted({shard: n for answer in answers for shard, n in answer[0]}.items())
        return jobs, tuple(shard * shards.rows + i for shard, n in counts for i in range(n))

    def _take_mixed(self) -> list[Job]:
        mixture, positions = self._mixture, self._position + np.arange(self._shards.batch_size)
        assert mixture
        indices, drawn = self._order[positions], dict[int, Drawn]()
        for name, reader in self._readers.items():
            rows = np.flatnonzero(indices == mixture.starts[name]).tolist()
            if len(examples := reader.take(len(rows))) < len(rows):
                reader.any_example()  # Raises, since only an empty part can run out.
            drawn |= {
                r: Drawn(mixture.sources[name], x) for r, x in zip(rows, examples, strict=True)
            }
        return [(int(positions[r]), int(indices[r]), drawn.get(r)) for r in self._rows.tolist()]
