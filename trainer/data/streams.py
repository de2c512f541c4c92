"""Reads a stream batch by batch, from a given position."""

import collections
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from meshfit.data.fields import where
from meshfit.data.shards import Shards
from meshfit.data.sources import Stream
from meshfit.errors import UsageError
from meshfit.trees import Example


class Cursor:
    """This host's place in a stream. It starts at `position`, skipping to there if need be."""

    def __init__(self, stream: Stream, split: str, shards: Shards, position: int) -> None:
        self._split, self._size = split, shards.batch_size
        self._is_per_host = stream.accepts("host")
        start = position
        if self._is_per_host:
            if len(shards.local()) * jax.process_count() > shards.count:
                raise UsageError(
                    f"{where(split)} is a stream for each host, but hosts here share rows of the "
                    "batch. Lower strategy.tensor to a host's devices, or use one shared stream."
                )
            start = position * int((shards.local_rows() < self._size).sum()) // self._size
        offered = {"host": jax.process_index(), "hosts": jax.process_count(), "start": start}
        arguments = {name: value for name, value in offered.items() if stream.accepts(name)}
        self._examples = self._read(stream, arguments, start)
        self._ahead: collections.deque[Example] = collections.deque()
        self._last: list[Example] = []

    def _read(self, stream: Stream, arguments: dict[str, int], start: int) -> Iterator[Example]:
        index = arguments.get("start", 0)
        try:
            for example in stream.make(**arguments):
                self._last = [example]
                if index >= start:
                    yield example
                index += 1
        except Exception as error:
            raise UsageError(
                f"{where(self._split, None, index)}: the stream raised "
                f"{type(error).__name__}: {error}"
            ) from error

    def take(self, rows: np.ndarray) -> list[Example]:
        """The examples for these rows of the next batch; fewer once the stream has ended."""
        count = len(rows) if self._is_per_host else self._size
        self._ahead.extend(itertools.islice(self._examples, max(count - len(self._ahead), 0)))
        batch = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        return batch if self._is_per_host else [batch[row] for row in rows if row < len(batch)]

    def any_example(self) -> Example:
        """An example to take shapes or padding from, without consuming it."""
        if not self._last:
            self._ahead.extend(itertools.islice(self._examples, 1))
        if not self._last:
            raise UsageError(
                f"{where(self._split)}: the stream is empty on host {jax.process_index()}. "
                "Give every host at least one example."
            )
        return self._last[0]
