"""Passes over a whole split, for `evaluate` and `predict`."""

import collections
import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import jax
import numpy as np

from meshfit.cluster.activity import Doing, doing
from meshfit.data.fields import Fields, where
from meshfit.data.loader import Loader
from meshfit.data.prefetch import prefetched
from meshfit.data.shards import Shards
from meshfit.data.sources import Source
from meshfit.data.splits import example_of
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import MOST_IN_FLIGHT
from meshfit.errors import UsageError
from meshfit.metrics import totals
from meshfit.step.survey import gathers

Split = tuple[Source, Fields]


def evaluate(engine: Engine, split: Split) -> dict[str, Any]:
    examples, sums = 0, np.float64(0)
    for result, count in _results("loss", engine, split):
        examples += count
        sums = sums + result.values.astype(np.float64)
    return {"examples": examples, **totals.finish(result.entries, np.asarray(sums))}


def predict(engine: Engine, split: Split) -> Any:
    return jax.tree.map(_join, *predictions(engine, split))


def predictions(engine: Engine, split: Split) -> Generator[Any, None, None]:
    """A batch at a time, without its padding rows."""
    for (outputs, mask), _ in _results("outputs", engine, split):
        yield jax.tree.map(lambda x, mask=mask: x[mask], outputs)


def _join(*parts: np.ndarray) -> np.ndarray:
    """Batches from shorter buckets are padded with zeros to the longest."""
    shape = np.max([part.shape for part in parts], axis=0)
    pads = ([(0, 0), *((0, n) for n in (shape - part.shape)[1:])] for part in parts)
    return np.concatenate([np.pad(part, pad) for part, pad in zip(parts, pads, strict=True)])


def _results(method: str, engine: Engine, split: Split) -> Iterator[tuple[Any, int]]:
    program, state, config = engine.program, engine.progress.state, engine.config
    # A microbatch's worth, which is what is known to fit.
    shards = Shards(program.strategy, -(-config.batch_size // config.microbatches))
    if config.microbatches > 1:
        example = example_of(*split, config, program.strategy.devices, training=False)
        if gathers(program.recipe, program.config, example, method):
            shards = Shards(program.strategy, config.batch_size, config.microbatches)
    function = program.evaluate if method == "loss" else program.predict
    in_flight: collections.deque[tuple[Any, int]] = collections.deque()
    loader = Loader(*split, shards, config, training=False)
    with (
        contextlib.closing(loader),
        prefetched(loader.evaluation_blocks(), loader.cancelled) as blocks,
    ):
        for index, (block, count) in enumerate(blocks):
            if len(in_flight) == MOST_IN_FLIGHT:
                yield _fetch(in_flight.popleft())
            if engine.between_batches:
                engine.between_batches()
            in_flight.append((function(state, block, program.replicate(np.int32(index)))[1], count))
    if not in_flight:
        raise UsageError(f"{where(split[1].split)} is empty. Give it examples or drop it.")
    yield from map(_fetch, in_flight)


def _fetch(result: Any) -> Any:
    with doing(Doing.DEVICES):
        return jax.device_get(result)
